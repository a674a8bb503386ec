#include "checkpoint/json_text.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "checkpoint/safetensors/file.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::checkpoint {
namespace {

constexpr int kMaxDepth = 100;  // Serialization is recursive.

// Python's literals for the floats that JSON lacks, each with its placeholder string.
constexpr std::array<std::pair<std::string_view, std::string_view>, 3> kPythonFloats = {{
    {"NaN", R"("\u0000NaN")"},
    {"Infinity", R"("\u0000Infinity")"},
    {"-Infinity", R"("\u0000-Infinity")"},
}};

// JSON is ASCII outside strings, so each non-ASCII UTF-16 code unit becomes a \u escape.
std::string ConvertUtf16ToAscii(std::string_view bytes, bool big_endian) {
  std::string text;
  for (size_t i = 0; i + 1 < bytes.size(); i += 2) {
    const int unit = uint8_t(bytes[i + !big_endian]) << 8 | uint8_t(bytes[i + big_endian]);
    if (i == 0 && unit == 0xFEFF) continue;
    text += unit < 0x80 ? std::string(1, char(unit)) : absl::StrFormat("\\u%04x", unit);
  }
  return text;
}

// Replaces kPythonFloats with their placeholders, and enforces kMaxDepth.
absl::StatusOr<std::string> NormalizeJson(std::string_view text) {
  std::string normalized;
  int depth = 0;
  for (bool in_string = false; !text.empty();) {
    if (text.front() == ' ') {  // Indentation is most of a formatted file.
      const size_t space_count = std::min(text.find_first_not_of(' '), text.size());
      normalized.append(in_string ? space_count : 1, ' ');
      text.remove_prefix(space_count);
      continue;
    }
    const auto literal = std::ranges::find_if(
        kPythonFloats, [&](const auto& row) { return !in_string && text.starts_with(row.first); });
    if (literal != kPythonFloats.end()) {
      normalized += literal->second;
      text.remove_prefix(literal->first.size());
      continue;
    }
    const char next = text.front();
    if (next == '"') in_string = !in_string;
    if (!in_string) depth += (next == '[' || next == '{') - (next == ']' || next == '}');
    if (depth > kMaxDepth) return MakeError("its nesting depth exceeds %d", kMaxDepth);
    const std::string_view token = text.substr(0, in_string && next == '\\' ? 2 : 1);
    normalized += token;
    text.remove_prefix(token.size());
  }
  return normalized;
}

}  // namespace

absl::StatusOr<Json> ParseJsonObject(std::string_view bytes) {
  if (bytes.starts_with("version https://git-lfs")) {
    return MakeError("it is a Git LFS pointer; fetch the file itself with `git lfs pull`");
  }
  std::string ascii;
  if (bytes.size() >= 2) {
    const bool big_endian = bytes[0] == 0 || bytes.starts_with("\xFE\xFF");
    if (big_endian || bytes[1] == 0 || bytes.starts_with("\xFF\xFE")) {
      bytes = ascii = ConvertUtf16ToAscii(bytes, big_endian);
    }
  }
  NC_ASSIGN_OR_RETURN(const std::string text, NormalizeJson(bytes));
  try {
    Json json = Json::parse(text);
    if (json.is_object()) return json;
    return MakeError("it is not a JSON object");
  } catch (const Json::parse_error& error) {
    if (error.byte > text.size()) return MakeError("it is truncated; download it again");
    const std::string_view parsed = std::string_view(text).substr(0, error.byte - 1);
    return MakeError("it has invalid JSON on line %d", std::ranges::count(parsed, '\n') + 1);
  } catch (const Json::out_of_range&) {
    return MakeError("it has a number that is too large");
  }
}

std::string FormatJson(const Json& json) {
  std::string text = json.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
  for (const auto& [literal, placeholder] : kPythonFloats) {
    // A placeholder that is a key, or the suffix of another string, is not replaced.
    const std::string from = absl::StrCat(" ", placeholder), to = absl::StrCat(" ", literal);
    absl::StrReplaceAll({{from + ",", to + ","}, {from + "\n", to + "\n"}}, &text);
  }
  return text + "\n";
}

}  // namespace narrowcast::checkpoint

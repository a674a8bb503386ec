#include "narrowcast/names.h"

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "narrowcast/status_macros.h"

namespace narrowcast {
namespace {

const char* GetName(const char* name) { return name; }
const char* GetName(const auto& entry) { return entry.name; }

template <typename Result, typename Table>
absl::StatusOr<Result> FindName(const Table& table, std::string_view name, std::string_view field) {
  for (size_t i = 0; i < table.size(); ++i) {
    if (name == GetName(table[i])) return static_cast<Result>(i);
  }
  const auto append_name = [](std::string* out, const auto& entry) { out->append(GetName(entry)); };
  return absl::InvalidArgumentError(absl::StrCat(
      field, " must be one of ", absl::StrJoin(table, ", ", append_name), "; got ", Quote(name)));
}

}  // namespace

absl::StatusOr<Dtype> ParseDtype(std::string_view name, std::string_view field) {
  return FindName<Dtype>(kDtypes, name, field);
}

absl::StatusOr<Rule> ParseRule(std::string_view name, std::string_view field) {
  return FindName<Rule>(kRuleNames, name, field);
}

std::vector<std::string> ListRuleNames(const Format& format) {
  std::vector<std::string> names;
  for (size_t i = 0; i < kRuleNames.size(); ++i) {
    const auto rule = static_cast<Rule>(i);
    if (rule != Rule::kCalibrated && format.supports_rule(rule)) names.emplace_back(kRuleNames[i]);
  }
  return names;
}

absl::StatusOr<Overflow> ParseOverflow(std::string_view name, std::string_view field) {
  return FindName<Overflow>(kOverflowNames, name, field);
}

absl::StatusOr<const Format*> ParseFormat(std::string_view name, std::string_view field) {
  for (const Format& format : kFormats) {
    if (!name.empty() && name == format.alias) return &format;
  }
  NC_ASSIGN_OR_RETURN(const size_t index, FindName<size_t>(kFormats, name, field));
  return &kFormats[index];
}

std::string Quote(std::string_view text) {
  constexpr size_t kMaxQuotedBytes = 200;
  return absl::StrCat("\"", absl::CHexEscape(text.substr(0, kMaxQuotedBytes)),
                      text.size() > kMaxQuotedBytes ? "...\"" : "\"");
}

}  // namespace narrowcast

#include "narrowcast/bench/spec.h"

#include <algorithm>
#include <array>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::bench {
namespace {

using StringPair = std::pair<std::string_view, std::string_view>;

constexpr std::array<std::string_view, 5> kCallNames = {"quantize", "dequantize", "linear", "cast",
                                                        "mlp"};

bool ParseDimensions(std::string_view text, Block& size) {
  const StringPair parts = absl::StrSplit(text, absl::MaxSplits('x', 1));
  return absl::SimpleAtoi(parts.first, &size.rows) && absl::SimpleAtoi(parts.second, &size.cols) &&
         size.rows > 0 && size.cols > 0;
}

absl::Status ParseOption(std::string_view token, Spec& spec) {
  const auto [name, value] = StringPair(absl::StrSplit(token, absl::MaxSplits('=', 1)));
  if (name == "rule") {
    NC_ASSIGN_OR_RETURN(spec.settings.rule, ParseRule(value));
    return absl::OkStatus();
  }
  if ((name == "block" && ParseDimensions(value, spec.settings.block.emplace())) ||
      (name == "m" && absl::SimpleAtoi(value, &spec.m) && spec.m > 0) ||
      (name == "experts" && absl::SimpleAtoi(value, &spec.experts) && spec.experts > 0) ||
      (name == "top_k" && absl::SimpleAtoi(value, &spec.top_k) && spec.top_k > 0) ||
      (name == "sigma" && absl::SimpleAtod(value, &spec.sigma) && spec.sigma > 0) ||
      (name == "offset" && absl::SimpleAtoi(value, &spec.offset) && spec.offset >= 0 &&
       spec.offset < 4096)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "expected a case option block=RxC, rule=NAME, m=ROWS, experts=COUNT, top_k=COUNT, "
      "sigma=X or offset=BYTES; got ",
      Quote(token)));
}

}  // namespace

absl::StatusOr<Spec> ParseSpec(std::string_view line) {
  const std::vector<std::string_view> tokens = absl::StrSplit(line, ' ', absl::SkipEmpty());
  const auto* call = tokens.empty() ? kCallNames.end() : std::ranges::find(kCallNames, tokens[0]);
  Block shape{};
  if (tokens.size() < 4 || call == kCallNames.end() || !ParseDimensions(tokens[3], shape)) {
    return absl::InvalidArgumentError(
        absl::StrCat("a case must be \"quantize|dequantize|linear DTYPE FORMAT ROWSxCOLS\", "
                     "\"mlp DTYPE FORMAT HIDDENxINTERMEDIATE\" or "
                     "\"cast DTYPE DTYPE ROWSxCOLS\", quoted as one argument; got ",
                     Quote(line)));
  }
  NC_ASSIGN_OR_RETURN(const Dtype dtype, ParseDtype(tokens[1]));
  const auto operation = static_cast<Call>(call - kCallNames.begin());
  Spec spec{operation, dtype, std::string(tokens[2]), {shape.rows, shape.cols}};
  for (size_t i = 4; i < tokens.size(); ++i) NC_RETURN_IF_ERROR(ParseOption(tokens[i], spec));
  if (spec.experts > 0 && spec.call != Call::kMlp) {
    return absl::InvalidArgumentError(
        absl::StrCat("experts= applies only to an mlp case; got ", Quote(line)));
  }
  if (spec.top_k > std::max<int64_t>(spec.experts, 1)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "top_k=", spec.top_k, " needs experts= of at least ", spec.top_k, "; got ", Quote(line)));
  }
  return spec;
}

std::vector<std::string> ListDefaultSpecs() {
  std::vector<std::string> specs;
  for (const char* call : {"quantize bf16 ", "dequantize bf16 "}) {
    for (const Format& format : kFormats) {
      specs.push_back(absl::StrCat(call, format.name, " 4096x4096"));
    }
  }
  for (const char* pair : {"f32 bf16", "f32 e4m3", "e4m3 f32"}) {
    specs.push_back(absl::StrCat("cast ", pair, " 4096x4096"));
  }
  for (const char* format : {"block_fp8", "fp4_planar"}) {
    for (const int m : {1, 8, 64}) {
      specs.push_back(absl::StrCat("linear bf16 ", format, " 14336x4096 m=", m));
    }
  }
  for (const int m : {1, 64}) {
    specs.push_back(absl::StrCat("mlp bf16 fp4_planar 2048x768 experts=128 top_k=8 m=", m));
  }
  return specs;
}

}  // namespace narrowcast::bench

// The names of dtypes, formats and options. For an unknown name, the Parse functions return
// INVALID_ARGUMENT with a message that starts with `field` and lists the valid names.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "narrowcast/dtype.h"
#include "narrowcast/format.h"

namespace narrowcast {

// Indexed by `Rule` and by `Overflow`.
inline constexpr std::array<const char*, 7> kRuleNames = {"rceil",   "floor",  "even",      "ceil",
                                                          "nearest", "search", "calibrated"};
inline constexpr std::array<const char*, 4> kOverflowNames = {"default", "saturate", "nonfinite",
                                                              "wrap"};

constexpr const char* ToString(Dtype dtype) { return GetDtypeInfo(dtype).name; }
constexpr const char* ToString(Rule rule) { return kRuleNames[static_cast<size_t>(rule)]; }
constexpr const char* ToString(Overflow mode) { return kOverflowNames[static_cast<size_t>(mode)]; }

absl::StatusOr<Dtype> ParseDtype(std::string_view name, std::string_view field = "dtype");
absl::StatusOr<Rule> ParseRule(std::string_view name, std::string_view field = "rule");
absl::StatusOr<Overflow> ParseOverflow(std::string_view name, std::string_view field = "overflow");

// Returns the names of the rules that `format` supports and that need no Hessian, starting with its
// default rule.
std::vector<std::string> ListRuleNames(const Format& format);

// Accepts aliases. The result points into `kFormats`.
absl::StatusOr<const Format*> ParseFormat(std::string_view name, std::string_view field = "format");

// Quotes, escapes and truncates untrusted `text` for an error message or a log.
std::string Quote(std::string_view text);

}  // namespace narrowcast

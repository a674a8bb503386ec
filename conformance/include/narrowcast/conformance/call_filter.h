// Selects calls by kind and scale rule, for an implementation that provides only some of them.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "narrowcast/format.h"

namespace narrowcast::conformance {

// kCast includes bitcasts, and kLinear includes the loading of its weights.
enum class CallKind : uint8_t { kQuantize, kDequantize, kCast, kLinear, kMlp };

// Indexed by CallKind.
inline constexpr std::array<const char*, 5> kCallNames = {"quantize", "dequantize", "cast",
                                                          "linear", "mlp"};

// An empty list selects every value.
struct CallFilter {
  // Returns INVALID_ARGUMENT, with the valid names, for an unknown name.
  static absl::StatusOr<CallFilter> Parse(const std::vector<std::string>& call_names,
                                          const std::vector<std::string>& rule_names);

  bool selects_all() const { return calls.empty() && rules.empty(); }

  // `rule` is set only for a Quantize call that applies one.
  bool Matches(CallKind call, std::optional<Rule> rule) const;

  std::vector<CallKind> calls;
  std::vector<Rule> rules;
};

}  // namespace narrowcast::conformance

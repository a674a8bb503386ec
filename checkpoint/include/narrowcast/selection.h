// Selects the weights of a checkpoint to quantize, independently of the format.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "narrowcast/checkpoint.h"

namespace narrowcast {

// Glob patterns. Each may match any consecutive sequence of the dot-separated parts of a name.
struct WeightFilter {
  // If not empty, only matching weights are quantized. A pattern that matches only weights that are
  // skipped by default, such as "lm_head", overrides that default.
  std::vector<std::string> include;
  std::vector<std::string> exclude;
};

// Returns why each of checkpoint.weights() is skipped, or "" for a weight to quantize, which is a
// non-empty matrix or stack of matrices. Fails with INVALID_ARGUMENT if a pattern matches nothing.
absl::StatusOr<std::vector<std::string>> GetSkipReasons(const Checkpoint& checkpoint,
                                                        const WeightFilter& filter = {});

// Returns a key shared by layers that inference engines fuse into one matrix with one global scale,
// such as q_proj, k_proj and v_proj of one attention module. Returns `name` for other weights.
std::string GetFusedGroup(std::string_view name);

// Returns the default rule for checkpoints, or std::nullopt if `format` has no rules.
std::optional<Rule> GetDefaultRule(const Format& format);

struct FormatChoice {
  const Format* format;
  std::optional<Rule> rule;  // Empty if the text names none.
};

// Parses "FORMAT" or "FORMAT:RULE", where "fp8" is block_fp8_f32. Fails with INVALID_ARGUMENT,
// naming `field`, if either is unknown or the format does not support the rule.
absl::StatusOr<FormatChoice> ParseFormatChoice(std::string_view text, std::string_view field);

}  // namespace narrowcast

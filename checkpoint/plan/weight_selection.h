// The details of the selection that GetSkipReasons summarizes.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "checkpoint/plan/architecture.h"
#include "narrowcast/selection.h"

namespace narrowcast::checkpoint {

struct WeightSelection {
  std::string reason;         // Empty if the weight is selected.
  bool is_stack = false;      // It holds a projection of all experts of a layer.
  bool is_in_layers = false;  // It is in the main network's repeated layers, and no embedding.
  bool is_prediction_layer = false;
  bool is_default = false;               // It would be selected without any pattern.
  bool is_filtered = false;              // The filter omits it.
  std::optional<size_t> override_index;  // The last of `override_patterns` that selects it.
};

// Returns one element for each of checkpoint.weights(). Fails as GetSkipReasons does.
absl::StatusOr<std::vector<WeightSelection>> SelectWeights(
    const Checkpoint& checkpoint, const Architecture& architecture, const WeightFilter& filter,
    const std::vector<std::string>& override_patterns);

// Returns INVALID_ARGUMENT unless the converter supports `block` and `rule` for `format`.
absl::Status CheckFormatOptions(const Format& format, std::optional<Block> block,
                                std::optional<Rule> rule);

}  // namespace narrowcast::checkpoint

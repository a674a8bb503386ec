// The planning steps that quantization and dequantization share.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "checkpoint/json_files.h"
#include "checkpoint/plan/architecture.h"
#include "narrowcast/conversion.h"

namespace narrowcast::checkpoint {

// Returns a plan that copies a dense `weight`, or dequantizes a quantized one to `dtype`.
WeightPlan MakeDensePlan(const Weight& weight, Dtype dtype, std::string reason);

// Assigns `plans` to shards that have `metadata`, and plans the other files of a directory.
// `config_additions` is an object whose members are added to config.json.
absl::StatusOr<ConversionPlan> AssemblePlan(const Checkpoint& input, std::vector<WeightPlan> plans,
                                            const FileMetadata& metadata,
                                            const Json& config_additions);

// Lists the files other than shards, index and config in `copied_files` and `omitted_files`.
absl::Status PlanOtherFiles(ConversionPlan& conversion);

// If the architecture's loaders find dense experts only in stacks, replaces the dense plans of each
// complete set of separate experts with the plan of their stack.
void MergeExperts(const Architecture& architecture, std::vector<WeightPlan>& plans);

std::vector<int> FindTensorParallelSizes(const Checkpoint& input,
                                         const std::vector<WeightPlan>& plans);

}  // namespace narrowcast::checkpoint

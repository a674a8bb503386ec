// Reads codes and scales that another program computed for a plan. docs/checkpoints.md describes
// the tensors.
#pragma once

#include <filesystem>
#include <vector>

#include "absl/status/status.h"
#include "narrowcast/conversion.h"

namespace narrowcast::checkpoint {

// Sets the `existing_planes` of the plans that have tensors in `directory`. Fails with
// INVALID_ARGUMENT if a tensor is missing, surplus or malformed. The writer validates the values.
absl::Status AttachPrecomputedPlanes(const std::filesystem::path& directory,
                                     std::vector<WeightPlan>& plans);

// Fails with INVALID_ARGUMENT if weights that engines fuse keep different global scales.
absl::Status CheckKeptGlobalScales(const std::vector<WeightPlan>& plans);

}  // namespace narrowcast::checkpoint

// The tensors of the checkpoints that `serve --weights` names.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "narrowcast/weight_source.h"

namespace narrowcast::cli {

struct WeightsArgument {
  std::string prefix;
  std::filesystem::path path;
};

// Parses "[PREFIX=]PATH". Text that is an existing path has no prefix, even if it contains "=".
WeightsArgument ParseWeightsArgument(const std::string& text);

// Reads only the headers. Experts stored as separate tensors are available both individually and as
// a stack. Fails with INVALID_ARGUMENT if a checkpoint has no tensor that is valid as a bank, or if
// two tensors have one name.
absl::StatusOr<std::shared_ptr<const WeightSource>> OpenWeights(
    const std::vector<WeightsArgument>& arguments);

}  // namespace narrowcast::cli

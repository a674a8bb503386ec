// Ranks the layers of a checkpoint by the sensitivities that `narrowcast-torch` measures.
#pragma once

#include <filesystem>
#include <vector>

#include "absl/status/statusor.h"
#include "narrowcast/checkpoint.h"

namespace narrowcast {

// Weights that are quantized together, such as the q, k and v projections of a layer.
struct SensitivityGroup {
  std::vector<const Weight*> weights;
  double sensitivity;           // The estimated increase of the model's loss.
  double loss_fraction = 0;     // Of the sum over all groups.
  double element_fraction = 0;  // Of the elements of all groups.
};

struct SensitivityRanking {
  const Format* format;                  // The format that was measured.
  std::vector<SensitivityGroup> groups;  // By descending sensitivity.
};

// Reads {"version": 1, "format": NAME, "groups": [{"tensors": [NAME...], "sensitivity":
// NUMBER}...]}. Fails with INVALID_ARGUMENT if the file is malformed or names a tensor that
// `checkpoint` lacks.
absl::StatusOr<SensitivityRanking> ReadSensitivities(const std::filesystem::path& path,
                                                     const Checkpoint& checkpoint);

}  // namespace narrowcast

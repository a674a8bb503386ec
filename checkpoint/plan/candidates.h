// The weights of an input, with the attributes that are the same in every variant of the output.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "checkpoint/plan/architecture.h"
#include "checkpoint/plan/weight_selection.h"

namespace narrowcast::checkpoint {

struct Candidate : WeightSelection {
  const Weight* weight;
  Shape shape;  // Of the dense tensor.
  std::optional<FormatChoice> format_override;
  std::vector<const Conditions*> module_matches;

  // Weights that an engine loads as one module, and that therefore need the same scheme.
  std::string fused_group;
  size_t group_index = 0;

  bool is_matrix = false;  // Whether it belongs to a module that a loader could quantize.
  bool is_main_network = false;
  bool is_expert = false;     // It is a separately stored matrix of one expert.
  bool is_mergeable = false;  // It is an expert that MergeExperts would stack if it were dense.

  // If it is a stack that can be split: the shape of each matrix, and the stack's orientation.
  std::optional<Shape> split_shape;
  bool is_transposed = false;

  bool is_selected() const { return reason.empty(); }
};

struct Candidates {
  std::vector<Candidate> weights;  // In the order of Checkpoint::weights().
  size_t group_count = 0;
  std::vector<std::string> notes;
};

struct FormatOverride {
  std::string pattern;
  FormatChoice choice;
};

// Parses QuantizationOptions::overrides.
absl::StatusOr<std::vector<FormatOverride>> ParseOverrides(const std::vector<std::string>& texts);

absl::StatusOr<Candidates> CollectCandidates(const Checkpoint& input,
                                             const Architecture& architecture,
                                             const QuantizationOptions& options);

// Returns the Candidate::fused_group of the weight `name`.
std::string GetFusionKey(const Architecture& architecture, const std::string& name);

}  // namespace narrowcast::checkpoint

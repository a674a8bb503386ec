// One way to write the requested quantization, and its consequences for each weight and loader.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/plan/architecture.h"
#include "checkpoint/plan/candidates.h"

namespace narrowcast::checkpoint {

struct Request {
  const Checkpoint* input;
  const Architecture* architecture;
  const Candidates* candidates;
  const QuantizationOptions* options;
  // The planner also evaluates other values than the options', to suggest them.
  FormatChoice choice;
  std::optional<Block> block;
  std::vector<std::string> targets;
  bool applies_overrides = true;

  // Whether the limits of loaders constrain the output.
  bool is_portable() const {
    return input->is_directory() && !options->allow_unportable && !choice.format->has_target();
  }
  // Returns the loader for which `limit` must be avoided, or "" if there is none.
  std::string GetAffectedTarget(const Limit& limit) const;
  const FormatChoice& GetChoice(const Candidate& candidate) const {
    return applies_overrides && candidate.format_override ? *candidate.format_override : choice;
  }
};

// The decisions that a request leaves to the planner.
struct Variant {
  bool keeps_quantized = true;  // Quantized weights that are not selected keep their codes.
  bool replaces_nvfp4_experts = false;
  bool splits_stacks = true;
  Block fp8_block{};
  Method method = Method::kFp8;
  bool quantizes_fp8_activations = true;
};

struct Decision {
  Scheme scheme;
  Storage storage = Storage::kLinear;
  bool is_kept = false;
  std::string reason;  // Empty if the weight is quantized.

  bool is_quantized() const { return reason.empty(); }
};

struct Assignment {
  Variant variant;
  Scheme default_scheme;            // Of a linear layer in the requested format.
  std::vector<Decision> decisions;  // One for each candidate.
  bool is_describable = true;       // Whether `variant.method` can describe all schemes.
  bool has_mixed_experts = false;

  // The limits that the output meets, in the table's order, each with the first such weight.
  std::map<const Limit*, const Candidate*> limits;
  std::set<std::pair<const ConfigPatch*, Scheme>> patches;

  double quantized_element_count = 0;
  // The share of the layers' elements that stays dense, without those that the filter omits.
  double dense_fraction = 0;
  std::string dense_reason;  // The reason that covers the most of those elements.
};

Assignment AssignSchemes(const Request& request, const Variant& variant);

// Returns whether the codes of `candidate` could be copied to the output.
bool IsKeepable(const Request& request, const Candidate& candidate);

}  // namespace narrowcast::checkpoint

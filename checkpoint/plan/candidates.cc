#include "checkpoint/plan/candidates.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/str_format.h"
#include "checkpoint/safetensors/file.h"
#include "checkpoint/tensor_name.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::checkpoint {
namespace {

// This limit bounds the memory of the plans, which could otherwise exceed the size of the stack.
constexpr int64_t kMaxExperts = 1 << 16;

// A model is published in either orientation. The gate and up rows are twice the columns of the
// down projection, so the two stacks of a layer determine it.
bool IsStackTransposed(const std::vector<Candidate*>& stacks, const Architecture& architecture) {
  if (stacks.size() == 2) {
    const bool is_gate_first = architecture.ListExpertNames(stacks[0]->weight->name, 0).size() == 2;
    const Shape &gate_up = stacks[!is_gate_first]->shape, &down = stacks[is_gate_first]->shape;
    if (gate_up[1] == 2 * down[2] && gate_up[2] == down[1]) return false;
    if (gate_up[2] == 2 * down[1] && gate_up[1] == down[2]) return true;
  }
  return architecture.stack_layout().transposed;
}

void SetSplitShapes(std::vector<Candidate>& candidates, const Architecture& architecture) {
  std::map<size_t, std::vector<Candidate*>> stacks_by_group;
  for (Candidate& candidate : candidates) {
    if (candidate.is_stack) stacks_by_group[candidate.group_index].push_back(&candidate);
  }
  for (const auto& [group, stacks] : stacks_by_group) {
    const bool is_transposed = IsStackTransposed(stacks, architecture);
    for (Candidate* stack : stacks) {
      const int64_t part_count = std::ssize(architecture.ListExpertNames(stack->weight->name, 0));
      const int64_t rows = stack->shape[1 + is_transposed], cols = stack->shape[2 - is_transposed];
      if (part_count == 0 || stack->shape[0] > kMaxExperts || rows % part_count != 0) continue;
      stack->split_shape = Shape{rows / part_count, cols};
      stack->is_transposed = is_transposed;
    }
  }
}

void ApplyOverrides(const std::vector<FormatOverride>& overrides, Candidates& candidates) {
  std::vector<std::optional<size_t>> index_by_group(candidates.group_count);
  for (const Candidate& candidate : candidates.weights) {
    std::optional<size_t>& index = index_by_group[candidate.group_index];
    if (candidate.is_selected()) index = std::max(index, candidate.override_index);
  }
  int64_t extended_count = 0;
  for (Candidate& candidate : candidates.weights) {
    const std::optional<size_t> index = index_by_group[candidate.group_index];
    if (index && candidate.reason == "not included") {
      candidate.reason.clear();
      candidate.is_filtered = false;
    }
    if (!index || !candidate.is_selected()) continue;
    candidate.format_override = overrides[*index].choice;
    extended_count += candidate.override_index != index;
  }
  if (extended_count == 0) return;
  candidates.notes.push_back(absl::StrFormat(
      "--override also applies to the weights that engines fuse with its matches (%d of them).",
      extended_count));
}

}  // namespace

std::string GetFusionKey(const Architecture& architecture, const std::string& name) {
  const std::vector<std::string> expert_names = architecture.ListExpertNames(name, 0);
  const TensorName parsed(expert_names.empty() ? name : expert_names[0]);
  const auto index = parsed.experts_index();
  return index ? parsed.JoinParts(0, *index + 1) : architecture.GetScaleGroup(name);
}

absl::StatusOr<std::vector<FormatOverride>> ParseOverrides(const std::vector<std::string>& texts) {
  std::vector<FormatOverride> overrides;
  for (const std::string& text : texts) {
    const size_t separator = text.rfind('=');
    if (separator == 0 || separator == text.npos) {
      return MakeError("--override must be PATTERN=FORMAT[:RULE], such as down_proj=fp8; got %s",
                       Quote(text));
    }
    NC_ASSIGN_OR_RETURN(const FormatChoice choice,
                        ParseFormatChoice(text.substr(separator + 1), "--override"));
    overrides.push_back({text.substr(0, separator), choice});
  }
  return overrides;
}

absl::StatusOr<Candidates> CollectCandidates(const Checkpoint& input,
                                             const Architecture& architecture,
                                             const QuantizationOptions& options) {
  NC_ASSIGN_OR_RETURN(const auto overrides, ParseOverrides(options.overrides));
  std::vector<std::string> patterns;
  patterns.reserve(overrides.size());
  for (const FormatOverride& entry : overrides) patterns.push_back(entry.pattern);
  NC_ASSIGN_OR_RETURN(auto selections,
                      SelectWeights(input, architecture, options.filter, patterns));
  Candidates candidates;
  std::map<std::string, size_t> group_indexes;
  int64_t forced_count = 0;
  for (size_t i = 0; i < selections.size(); ++i) {
    const Weight& weight = input.weights()[i];
    const TensorName name(weight.name);
    Candidate& candidate = candidates.weights.emplace_back(
        Candidate{std::move(selections[i]), &weight, weight.dense_shape()});
    candidate.fused_group = GetFusionKey(architecture, weight.name);
    candidate.group_index =
        group_indexes.try_emplace(candidate.fused_group, group_indexes.size()).first->second;
    if (weight.shape.size() < 2) continue;
    candidate.module_matches = architecture.MatchModules(weight.name);
    candidate.is_matrix = candidate.is_stack || (name.is_weight && weight.shape.size() == 2);
    candidate.is_main_network =
        candidate.is_in_layers || (!candidate.is_prediction_layer && !name.auxiliary_index());
    candidate.is_expert = name.is_single_expert();
    candidate.is_mergeable =
        architecture.stack_layout().merge && !architecture.GetStackName(weight.name).empty();
    forced_count += candidate.is_selected() && !candidate.is_default;
  }
  candidates.group_count = group_indexes.size();
  if (forced_count > 0 && input.is_directory()) {
    candidates.notes.push_back(absl::StrFormat(
        "The patterns select weights that loaders may expect to be dense (%d of them).",
        forced_count));
  }
  SetSplitShapes(candidates.weights, architecture);
  ApplyOverrides(overrides, candidates);
  return candidates;
}

}  // namespace narrowcast::checkpoint

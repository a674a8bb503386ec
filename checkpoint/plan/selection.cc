#include "narrowcast/selection.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <ranges>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "checkpoint/plan/weight_selection.h"
#include "checkpoint/safetensors/file.h"
#include "checkpoint/tensor_name.h"
#include "narrowcast/names.h"
#include "narrowcast/plan.h"
#include "narrowcast/status_macros.h"

namespace narrowcast {
namespace {

using checkpoint::IsOneOf;
using checkpoint::MatchesPattern;
using checkpoint::TensorName;
using checkpoint::WeightSelection;

// The fields of these structs are described in selection.json.
struct SkipRule {
  std::string reason;
  std::vector<std::string> parts, leaves, traits, siblings;
  bool is_outside_layers = false;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(SkipRule, reason, parts, leaves, traits, siblings,
                                                is_outside_layers)

struct SelectionTable {
  std::map<std::string, std::string> default_rules;
  std::vector<std::vector<std::string>> fused_layers;
  std::vector<SkipRule> skip_rules;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SelectionTable, default_rules, fused_layers, skip_rules)

// The Python package ships the same file, so `offload` makes the converter's choices.
const SelectionTable& GetSelectionTable() {
  static constexpr unsigned char kJson[] = {
#embed "../../client/python/src/narrowcast/torch/selection.json"
  };
  static const auto& table = *new auto(nlohmann::json::parse(kJson).get<SelectionTable>());
  return table;
}

// Returns why `weight` cannot be quantized under any filter, or "" if it can.
std::string GetUnsupportedReason(const Weight& weight) {
  if (weight.shape.size() < 2) return "not a matrix";
  if (weight.element_count() == 0) return "empty";
  if (weight.layout || weight.dense_dtype()) return "";
  return absl::StrCat(weight.data.dtype, " is not F32, BF16 or F16");
}

// GPT-2's Conv1D layers have the same names as the linear layers of other models. c_attn and c_fc
// have more outputs than inputs, so their shape reveals the transposition.
bool IsTransposed(const Weight& weight) {
  const TensorName name(weight.name);
  return name.is_weight && IsOneOf(name.leaf(), {"c_attn", "c_fc"}) && weight.shape.size() == 2 &&
         weight.shape[0] < weight.shape[1];
}

// Supports a leading and a trailing '*'. fnmatch is too slow for every part of 100,000 names.
bool MatchesWildcard(std::string_view part, std::string_view pattern) {
  const bool has_any_prefix = absl::ConsumePrefix(&pattern, "*");
  const bool has_any_suffix = absl::ConsumeSuffix(&pattern, "*");
  if (has_any_prefix) return has_any_suffix ? part.contains(pattern) : part.ends_with(pattern);
  return has_any_suffix ? part.starts_with(pattern) : part == pattern;
}

bool MatchesSkipRule(const SkipRule& rule, const Checkpoint& checkpoint, const TensorName& name,
                     const std::vector<std::string_view>& weight_traits) {
  const auto matches_leaf = [&](std::string_view pattern) {
    return MatchesWildcard(name.leaf(), pattern);
  };
  const auto matches_part = [&](std::string_view pattern) {
    return name.FindPart([&](std::string_view part) { return MatchesWildcard(part, pattern); })
        .has_value();
  };
  const auto has_trait = [&](std::string_view trait) {
    return std::ranges::contains(weight_traits, trait);
  };
  const auto has_sibling = [&](std::string_view sibling) {
    return checkpoint.Find(absl::StrCat(name.parent(), ".", sibling)) != nullptr;
  };
  return (std::ranges::any_of(rule.leaves, matches_leaf) ||
          std::ranges::any_of(rule.parts, matches_part) ||
          std::ranges::any_of(rule.traits, has_trait)) &&
         std::ranges::all_of(rule.siblings, has_sibling);
}

struct ModelTraits {
  bool has_numbered_layers;
  bool has_transposed_layers;
};

// DeepSeek-V3 and GLM number these layers after those of the main network.
bool IsPredictionLayer(const Checkpoint& checkpoint, const TensorName& name,
                       const checkpoint::ModelStructure& structure) {
  if (name.FindPart([](std::string_view part) { return part.starts_with("mtp"); })) return true;
  const size_t index = name.layer_index().value_or(0);
  int64_t layer = 0;
  if (index == 0 || name.parts[index - 1] != "layers" || structure.layer_count == 0 ||
      !absl::SimpleAtoi(name.parts[index], &layer) || layer < structure.layer_count) {
    return false;
  }
  return layer < structure.layer_count + structure.prediction_layer_count ||
         checkpoint.Find(name.JoinParts(0, index + 1) + ".eh_proj.weight") != nullptr;
}

WeightSelection SelectByDefault(const Checkpoint& checkpoint,
                                const checkpoint::Architecture& architecture, const Weight& weight,
                                const ModelTraits& traits) {
  const TensorName name(weight.name);
  if (IsPredictionLayer(checkpoint, name, architecture.structure())) {
    return {.reason = "part of a multi-token prediction layer", .is_prediction_layer = true};
  }
  if (name.is_weight && weight.shape.size() == 2 && architecture.IsSelected(weight.name)) {
    return {.is_in_layers = true};
  }
  const bool is_stack =
      weight.shape.size() == 3 &&
      (name.is_fused_experts() || !architecture.ListExpertNames(weight.name, 0).empty());
  const bool is_numbered = !traits.has_numbered_layers || name.layer_index();
  std::vector<std::string_view> weight_traits;
  if (is_stack) weight_traits.emplace_back("expert_stack");
  if (weight.shape.size() > 2) weight_traits.emplace_back("more_than_two_axes");
  if (!name.is_weight) weight_traits.emplace_back("not_named_weight");
  if (!is_numbered) weight_traits.emplace_back("outside_numbered_layers");
  for (const SkipRule& rule : GetSelectionTable().skip_rules) {
    if (!MatchesSkipRule(rule, checkpoint, name, weight_traits)) continue;
    return {rule.reason, is_stack, is_numbered && !rule.is_outside_layers};
  }
  const bool is_transposed =
      traits.has_transposed_layers && IsOneOf(name.leaf(), {"c_attn", "q_attn", "c_fc", "c_proj"});
  return {is_transposed ? "transposed: stored as [in, out], which loaders do not quantize" : "",
          is_stack, /*is_in_layers=*/true};
}

std::vector<WeightSelection> SelectAllByDefault(const Checkpoint& checkpoint,
                                                const checkpoint::Architecture& architecture) {
  const auto is_numbered = [](const Weight& weight) {
    return TensorName(weight.name).layer_index().has_value();
  };
  const ModelTraits traits{std::ranges::any_of(checkpoint.weights(), is_numbered),
                           std::ranges::any_of(checkpoint.weights(), IsTransposed)};
  std::vector<WeightSelection> selections;
  for (const Weight& weight : checkpoint.weights()) {
    WeightSelection& selection = selections.emplace_back(GetUnsupportedReason(weight));
    if (!selection.reason.empty()) continue;
    if (checkpoint.is_directory()) {
      selection = SelectByDefault(checkpoint, architecture, weight, traits);
    } else if (weight.shape.size() > 2 && !weight.layout && !weight.name.contains("expert")) {
      selection.reason = "more than two axes";
    }
    selection.is_default = selection.reason.empty();
  }
  return selections;
}

absl::Status MakeNoMatchError(std::string_view flag, const std::string& pattern) {
  return checkpoint::MakeError(
      "%s %s matches no matrix; use a glob such as '*.mlp.*' on the names in `narrowcast inspect`",
      flag, Quote(pattern));
}

}  // namespace

std::optional<size_t> checkpoint::TensorName::auxiliary_index() const {
  return FindPart([](std::string_view part) {
    return std::ranges::any_of(GetSelectionTable().skip_rules.front().parts,
                               [&](const auto& pattern) { return MatchesWildcard(part, pattern); });
  });
}

absl::StatusOr<std::vector<WeightSelection>> checkpoint::SelectWeights(
    const Checkpoint& checkpoint, const Architecture& architecture, const WeightFilter& filter,
    const std::vector<std::string>& override_patterns) {
  const std::vector<Weight>& weights = checkpoint.weights();
  std::vector<WeightSelection> selections = SelectAllByDefault(checkpoint, architecture);
  for (WeightSelection& selection : selections) {
    if (filter.include.empty()) break;
    if (selection.is_default) selection.reason = "not included";
    selection.is_filtered = true;
  }
  const auto select = [&](std::string_view flag, const std::string& pattern,
                          std::optional<size_t> override_index) {
    std::vector<size_t> default_matches, skipped_matches;
    for (size_t i = 0; i < weights.size(); ++i) {
      if (!MatchesPattern(pattern, weights[i].name)) continue;
      if (!GetUnsupportedReason(weights[i]).empty()) continue;
      (selections[i].is_default ? default_matches : skipped_matches).push_back(i);
    }
    const auto& matches = default_matches.empty() ? skipped_matches : default_matches;
    for (const size_t i : matches) {
      selections[i].reason.clear();
      selections[i].is_filtered = false;
      selections[i].override_index = override_index;
    }
    return matches.empty() ? MakeNoMatchError(flag, pattern) : absl::OkStatus();
  };
  for (const std::string& pattern : filter.include) {
    NC_RETURN_IF_ERROR(select("--include", pattern, std::nullopt));
  }
  for (size_t i = 0; i < override_patterns.size(); ++i) {
    NC_RETURN_IF_ERROR(select("--override", override_patterns[i], i));
  }
  for (const std::string& pattern : filter.exclude) {
    bool matched = false;
    for (size_t i = 0; i < weights.size(); ++i) {
      if (!MatchesPattern(pattern, weights[i].name)) continue;
      matched = selections[i].is_filtered = true;
      if (selections[i].reason.empty()) selections[i].reason = "excluded";
    }
    // A tied lm_head is not stored, but scripts shared by many models still exclude it.
    if (matched || MatchesPattern(pattern, "lm_head.weight")) continue;
    return MakeNoMatchError("--exclude", pattern);
  }
  return selections;
}

absl::StatusOr<std::vector<std::string>> GetSkipReasons(const Checkpoint& checkpoint,
                                                        const WeightFilter& filter) {
  NC_ASSIGN_OR_RETURN(
      const std::vector<WeightSelection> selections,
      checkpoint::SelectWeights(checkpoint, checkpoint::Architecture(checkpoint), filter, {}));
  return std::views::transform(selections, &WeightSelection::reason) |
         std::ranges::to<std::vector>();
}

std::string GetFusedGroup(std::string_view name) {
  const TensorName parsed(name);
  for (const auto& leaves : GetSelectionTable().fused_layers) {
    if (std::ranges::contains(leaves, parsed.leaf())) {
      return absl::StrCat(parsed.parent(), "/", leaves[0]);
    }
  }
  return std::string(name);
}

std::optional<Rule> GetDefaultRule(const Format& format) {
  const auto& rules = GetSelectionTable().default_rules;
  if (const auto found = rules.find(format.name); found != rules.end()) {
    return ParseRule(found->second).value();
  }
  return format.has_rule() ? std::optional(format.default_rule()) : std::nullopt;
}

absl::StatusOr<FormatChoice> ParseFormatChoice(std::string_view text, std::string_view field) {
  const std::vector<std::string_view> fields = absl::StrSplit(text, absl::MaxSplits(':', 1));
  NC_ASSIGN_OR_RETURN(const Format* format,
                      ParseFormat(fields[0] == "fp8" ? "block_fp8_f32" : fields[0], field));
  if (fields.size() == 1) return FormatChoice{format, std::nullopt};
  NC_ASSIGN_OR_RETURN(const Rule rule, ParseRule(fields[1], absl::StrCat("the rule in ", field)));
  NC_RETURN_IF_ERROR(checkpoint::CheckFormatOptions(*format, std::nullopt, rule));
  return FormatChoice{format, rule};
}

absl::Status checkpoint::CheckFormatOptions(const Format& format, std::optional<Block> block,
                                            std::optional<Rule> rule) {
  if (rule == Rule::kCalibrated) {
    return MakeError("the rule calibrated needs a forward pass; use `narrowcast-torch quantize`");
  }
  NC_ASSIGN_OR_RETURN(const TensorSpec spec, TensorSpec::Create(Dtype::kF32, {0, 0}, "input"));
  return PlanQuantize(spec, format.name, {.block = block, .rule = rule}).status();
}

}  // namespace narrowcast

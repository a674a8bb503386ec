// Names the dense modules and the members of each config group.
#include <functional>
#include <ranges>
#include <set>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "checkpoint/plan/quantization_config.h"
#include "checkpoint/tensor_name.h"

namespace narrowcast::checkpoint {
namespace {

using NameSet = std::set<std::string>;

bool ContainsPrefix(const NameSet& names, const std::string& prefix) {
  const auto found = names.lower_bound(prefix);
  return found != names.end() && found->starts_with(prefix);
}

std::string ReverseString(const std::string& text) { return {text.rbegin(), text.rend()}; }

std::string EscapeRegex(std::string_view text) {
  std::string pattern;
  for (const char character : text) {
    if (absl::ascii_ispunct(character) && character != '_') pattern += '\\';
    pattern += character;
  }
  return pattern;
}

// Returns the number of parts in the module name. Loaders treat a layer's experts as one module.
size_t CountModuleParts(const TensorName& name) {
  return name.is_single_expert() || name.is_fused_experts() ? *name.experts_index() + 1
                                                            : name.parts.size();
}

// Returns the substring that is unchanged when a loader renames prefixes, such as "vision_tower" or
// "layers.0.mlp.gate". Returns "" outside the repeated layers.
std::string GetStableName(const TensorName& name) {
  if (const auto auxiliary = name.auxiliary_index()) return std::string(name.parts[*auxiliary]);
  const size_t end = CountModuleParts(name);
  const auto layer = name.layer_index();
  return layer && *layer < end ? name.JoinParts(*layer == 0 ? 0 : *layer - 1, end) : "";
}

Scheme GetScheme(const WeightPlan& plan) {
  const Block block = plan.layout->grid().block;
  return {&plan.layout->format(), block.rows, block.cols, plan.activations};
}

// The experts of a layer are one module, so one plan of each scheme represents them.
std::vector<std::reference_wrapper<const WeightPlan>> SkipRepeatedExperts(
    const std::vector<WeightPlan>& plans) {
  std::vector<std::reference_wrapper<const WeightPlan>> representatives;
  std::set<std::pair<std::string_view, Scheme>> seen;
  for (const WeightPlan& plan : plans) {
    if (!plan.layout || !plan.fused_group.ends_with(".experts") ||
        seen.emplace(plan.fused_group, GetScheme(plan)).second) {
      representatives.emplace_back(plan);
    }
  }
  return representatives;
}

// Returns a regex for the module of `name`, from its part `begin`.
std::string MakeTarget(const Architecture& architecture, const TensorName& name, size_t begin) {
  if (name.is_single_expert()) {
    // Loaders rename the modules between the layer and its experts, and the projections.
    const size_t experts = *name.experts_index(), end = std::min(*name.layer_index() + 1, experts);
    const std::string layer = begin < end ? EscapeRegex(name.JoinParts(begin, end) + ".") : "";
    return absl::StrCat(R"(re:(.*\.)?)", layer, R"((.*\.)?experts\.\d+\..*)");
  }
  // SGLang matches the fused name and the class "Linear" before the name of each member.
  const std::string leaf(name.leaf()), fused_name = architecture.GetFusedName(leaf);
  const std::string parent = name.JoinParts(begin, name.parts.size() - 1);
  const std::string pattern = absl::StrCat(
      R"(re:(.*\.)?)", parent.empty() ? "" : EscapeRegex(parent + "."),
      fused_name.empty() ? EscapeRegex(leaf)
                         : absl::StrCat("(", EscapeRegex(leaf), "|", EscapeRegex(fused_name), ")"),
      "$");
  // transformers reads the routed experts in the first group whose regex contains "experts".
  return absl::StrReplaceAll(pattern, {{"experts", "expert[s]"}});
}

// Returns the index of the part from which a module name is unchanged by renamed prefixes.
size_t GetStableIndex(const TensorName& name) {
  const size_t layer = name.layer_index().value_or(0);
  return name.auxiliary_index() || layer == 0 ? 0 : layer - 1;
}

}  // namespace

DenseModules ListDenseModules(const Architecture& architecture, Method method,
                              const std::vector<WeightPlan>& plans) {
  NameSet dense, quantized, reversed, dense_names = {""}, quantized_names;
  for (const WeightPlan& plan : SkipRepeatedExperts(plans)) {
    // Loaders know a stack by the module that would hold its separate experts.
    const std::vector<std::string> expert_names = architecture.ListExpertNames(plan.name, 0);
    for (const std::string& alias :
         architecture.ListAliases(expert_names.empty() ? plan.name : expert_names[0])) {
      const TensorName name(alias);
      const std::string module = name.JoinParts(0, CountModuleParts(name));
      if (plan.layout) {
        quantized.insert(module);
        reversed.insert(ReverseString(module));
        quantized_names.insert(GetStableName(name));
      } else if (name.is_fused_experts() || !expert_names.empty() ||
                 (name.is_weight && plan.shape.size() == 2)) {
        dense.insert(module);
        dense_names.insert(GetStableName(name));
      }
    }
  }
  // A tied lm_head is not stored in the checkpoint.
  if (!ContainsPrefix(reversed, ReverseString("lm_head"))) dense.insert("lm_head");
  DenseModules modules;
  for (const std::string& module : dense) {
    if (quantized.contains(module)) continue;
    modules.names.push_back(module);
    // transformers also skips each module whose name starts or ends with an entry.
    const bool is_ambiguous =
        ContainsPrefix(quantized, module) || ContainsPrefix(reversed, ReverseString(module));
    modules.patterns.push_back(is_ambiguous ? EscapeRegex(module) + "$" : module);
  }
  if (method != Method::kCompressedTensors) return modules;
  // compressed-tensors matches a plain entry only against an entire name.
  for (const std::string& stable_name : dense_names) {
    if (quantized_names.contains(stable_name)) continue;
    modules.names.push_back(
        stable_name.empty() ? R"(re:(?!(.*\.)?\d+(\.|$)))"
                            : absl::StrCat(R"(re:(.*\.)?)", EscapeRegex(stable_name), R"((\.|$))"));
  }
  return modules;
}

std::map<Scheme, std::vector<std::string>> ListGroupTargets(const Architecture& architecture,
                                                            const Assignment& assignment,
                                                            const std::vector<WeightPlan>& plans) {
  auto representatives =
      SkipRepeatedExperts(plans) |
      std::views::filter([](const WeightPlan& plan) { return plan.layout.has_value(); });
  // A stable name can match several modules, as in an encoder and a decoder.
  std::map<std::string, std::set<Scheme>> schemes_by_target;
  for (const WeightPlan& plan : representatives) {
    const TensorName name(plan.name);
    schemes_by_target[MakeTarget(architecture, name, GetStableIndex(name))].insert(GetScheme(plan));
  }
  std::map<Scheme, NameSet> targets;
  for (const WeightPlan& plan : representatives) {
    if (GetScheme(plan) == assignment.default_scheme) continue;
    for (const std::string& alias : architecture.ListAliases(plan.name)) {
      const TensorName name(alias);
      std::string target = MakeTarget(architecture, name, GetStableIndex(name));
      if (name.is_single_expert() && !assignment.has_mixed_experts) {
        target = R"(re:.*\.experts\.\d+\..*)";
      } else if (schemes_by_target[target].size() > 1) {
        target = MakeTarget(architecture, name, 0);
      }
      targets[GetScheme(plan)].insert(std::move(target));
    }
  }
  std::map<Scheme, std::vector<std::string>> lists;
  for (const auto& [scheme, names] : targets) lists[scheme].assign_range(names);
  return lists;
}

}  // namespace narrowcast::checkpoint

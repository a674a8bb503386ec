// Plans the dense stacks that replace separately stored experts.
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "checkpoint/plan/assembly.h"

namespace narrowcast::checkpoint {
namespace {

using PlansByName = std::map<std::string, const WeightPlan*>;

// Returns std::nullopt unless `experts` are dense, complete, and of one shape and dtype.
std::optional<WeightPlan> MakeStackPlan(const Architecture& architecture, const std::string& name,
                                        const PlansByName& experts) {
  const WeightPlan& first = *experts.begin()->second;
  const std::optional<Dtype> dtype = first.dtype ? first.dtype : first.source->dense_dtype();
  if (!dtype || first.shape.size() != 2 || first.element_count() == 0) return std::nullopt;
  WeightPlan stack{.source = first.source,
                   .name = name,
                   .transposes = architecture.stack_layout().transposed,
                   .dtype = dtype,
                   .reason = first.reason};
  int64_t expert_count = 0;
  while (stack.merged_experts.size() < experts.size()) {
    for (const std::string& expert_name : architecture.ListExpertNames(name, expert_count++)) {
      const auto found = experts.find(expert_name);
      if (found == experts.end()) return std::nullopt;
      const WeightPlan& plan = *found->second;
      if (plan.layout || plan.shape != first.shape ||
          plan.tensors[0].dtype != first.tensors[0].dtype) {
        return std::nullopt;
      }
      stack.merged_experts.push_back(plan.source);
    }
  }
  stack.shape = {expert_count, first.shape[0] * std::ssize(experts) / expert_count, first.shape[1]};
  if (stack.transposes) std::swap(stack.shape[1], stack.shape[2]);
  stack.tensors = {
      {name, first.tensors[0].dtype, stack.shape, first.output_bytes() * std::ssize(experts)}};
  return stack;
}

}  // namespace

void MergeExperts(const Architecture& architecture, std::vector<WeightPlan>& plans) {
  if (!architecture.stack_layout().merge) return;
  std::map<std::string, PlansByName> experts_by_stack;
  for (const WeightPlan& plan : plans) {
    const std::string stack_name = architecture.GetStackName(plan.name);
    if (!stack_name.empty()) experts_by_stack[stack_name][plan.name] = &plan;
  }
  std::vector<WeightPlan> stacks;
  std::set<const Weight*> merged;
  for (const auto& [name, experts] : experts_by_stack) {
    if (std::optional<WeightPlan> stack = MakeStackPlan(architecture, name, experts)) {
      merged.insert_range(stack->merged_experts);
      stacks.push_back(*std::move(stack));
    }
  }
  std::erase_if(plans, [&](const WeightPlan& plan) { return merged.contains(plan.source); });
  plans.append_range(stacks);
}

}  // namespace narrowcast::checkpoint

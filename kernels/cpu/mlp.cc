#include <ranges>
#include <vector>

#include "kernels/cpu/operations.h"
#include "kernels/cpu/panel_bank.h"
#include "kernels/cpu/scratch_buffer.h"
#include "narrowcast/codec/dispatch.h"
#include "narrowcast/mlp_groups.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::cpu {
namespace {

// Each group reads its experts' weights once, so large groups are faster.
constexpr int64_t kMaxGroupBytes = 64 << 20;
constexpr int64_t kRetainedGroupBytes = 8 << 20;
// The cost of activating one element, in the units of ThreadPool::ParallelFor.
constexpr int64_t kActivationWork = 4;

float LoadRoutingWeight(const SlotInfo& slot) {
  if (slot.routing_weight == nullptr) return 1;
  return codec::VisitDense(slot.weight_dtype, [&](auto dtype) {
    return codec::Decode<dtype>(codec::LoadAt<codec::Raw<dtype>>(slot.routing_weight, 0));
  });
}

void ActivateSlots(CpuContext context, const MlpPlan& plan, const MlpGroup& group,
                   const MlpSlots& slots, uint8_t* scratch) {
  const auto activate = context.kernel_table.select_mlp().activate;
  const int64_t count = std::ssize(group.slots);
  const int64_t work = count * slots.hidden_cols * kActivationWork;
  context.pool.ParallelFor(count, work, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      uint8_t* slot = scratch + index * slots.slot_bytes;
      activate(plan.activation, plan.gate_layout, reinterpret_cast<const float*>(slot),
               slots.hidden_cols, group.slots[index].hidden_dtype, slot + slots.hidden_offset);
    }
  });
}

void SumSlots(CpuContext context, const MlpGroup& group, const MlpSlots& slots,
              const uint8_t* scratch) {
  const auto sum_terms = context.kernel_table.select_mlp().sum_terms;
  const std::vector<float> weights(std::from_range,
                                   std::views::transform(group.slots, LoadRoutingWeight));
  const int64_t work = (std::ssize(weights) + std::ssize(group.sums)) * slots.output_cols;
  context.pool.ParallelFor(std::ssize(group.sums), work, [&](int64_t begin, int64_t end) {
    for (const RoutedSum& sum : absl::MakeSpan(group.sums).subspan(begin, end - begin)) {
      sum_terms(scratch + sum.first_slot * slots.slot_bytes, slots.slot_bytes,
                absl::MakeSpan(weights).subspan(sum.first_slot, sum.slot_count), slots.output_cols,
                sum.output_dtype, sum.output);
    }
  });
}

}  // namespace

absl::Status Mlp(CpuContext context, const Projections<const Bank*>& banks,
                 absl::Span<const MlpCall> calls) {
  if (calls.empty()) return absl::OkStatus();
  const MlpSlots slots = PlanMlpSlots(banks, calls, kMaxGroupBytes);
  ScratchBuffer<MlpSlots, kRetainedGroupBytes> buffer;
  NC_ASSIGN_OR_RETURN(uint8_t* const scratch, buffer.Reserve(slots.total_bytes()));
  const auto downcast = [](const Bank* bank) { return static_cast<const PanelBank*>(bank); };
  return ForEachMlpGroup(banks, calls, slots, scratch, [&](const MlpGroup& group) -> absl::Status {
    NC_RETURN_IF_ERROR(MultiplyRows(
        context, {{downcast(banks.gate), group.rows.gate}, {downcast(banks.up), group.rows.up}}));
    ActivateSlots(context, *calls.front().plan, group, slots, scratch);
    NC_RETURN_IF_ERROR(MultiplyRows(context, {{downcast(banks.down), group.rows.down}}));
    SumSlots(context, group, slots, scratch);
    return absl::OkStatus();
  });
}

}  // namespace narrowcast::cpu

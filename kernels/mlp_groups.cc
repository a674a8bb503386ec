#include "narrowcast/mlp_groups.h"

#include <algorithm>
#include <optional>

#include "narrowcast/status_macros.h"

namespace narrowcast {
namespace {

constexpr int64_t kMaxGroupSize = 1 << 15;  // Limits both the slots and the sums.
constexpr int64_t kSlotAlignment = 64;
constexpr int64_t kSumBytes = sizeof(float);

class MlpGroupBuilder {
 public:
  MlpGroupBuilder(const Projections<const Bank*>& banks, const MlpSlots& slots, uint8_t* scratch,
                  absl::FunctionRef<absl::Status(const MlpGroup&)> run)
      : banks_(banks), slots_(slots), scratch_(scratch), run_(run) {}

  absl::Status AddRow(const MlpCall& call, int64_t row) {
    const MlpPlan& plan = *call.plan;
    if (used_slot_count() + plan.top_k > slots_.count || std::ssize(group_.sums) == kMaxGroupSize) {
      NC_RETURN_IF_ERROR(Flush());
    }
    const int64_t first_slot = used_slot_count();
    for (int64_t index = row * plan.top_k; index < (row + 1) * plan.top_k; ++index) {
      const int32_t expert = plan.experts.empty() ? 0 : plan.experts[index];
      if (expert == kSkippedExpert) continue;
      if (used_slot_count() == slots_.count) {
        // This row alone fills the group. Its partial sum remains in slot 0, with a weight of 1.
        group_.sums.push_back({0, slots_.count, scratch_, Dtype::kF32});
        NC_RETURN_IF_ERROR(Flush());
        group_.slots.push_back({nullptr, Dtype::kF32, plan.input});
      }
      AddTerm(call, row, index, expert);
    }
    const Dtype dtype = plan.output.dtype();
    group_.sums.push_back({first_slot, used_slot_count() - first_slot,
                           call.output + row * slots_.output_cols * GetDtypeInfo(dtype).bytes,
                           dtype});
    return absl::OkStatus();
  }

  absl::Status Flush() {
    if (group_.sums.empty()) return absl::OkStatus();
    for (auto* rows : {&group_.rows.gate, &group_.rows.up, &group_.rows.down}) {
      std::ranges::sort(*rows, {},
                        [](const auto& row) { return std::pair(row.matrix, row.output); });
    }
    NC_RETURN_IF_ERROR(run_(group_));
    group_ = {};
    return absl::OkStatus();
  }

 private:
  int64_t used_slot_count() const { return std::ssize(group_.slots); }

  void AddTerm(const MlpCall& call, int64_t row, int64_t index, int64_t expert) {
    const MlpPlan& plan = *call.plan;
    const auto make_row = [&](const Bank* bank, const uint8_t* input, const uint8_t* bias,
                              std::optional<Dtype> bias_dtype, uint8_t* output) {
      const Dtype dtype = bias_dtype.value_or(Dtype::kF32);
      const int64_t bias_bytes = bank->layout().grid().rows * GetDtypeInfo(dtype).bytes;
      return LinearRow{expert,     input,      bias_dtype ? bias + expert * bias_bytes : nullptr,
                       output,     plan.input, dtype,
                       Dtype::kF32};
    };
    const uint8_t* input =
        call.activations + row * banks_.up->layout().grid().cols * GetDtypeInfo(plan.input).bytes;
    uint8_t* slot = scratch_ + used_slot_count() * slots_.slot_bytes;
    uint8_t* up_sums = slot;
    if (plan.gate_layout == GateLayout::kSeparate) {
      group_.rows.gate.push_back(
          make_row(banks_.gate, input, call.biases.gate, plan.biases.gate, slot));
      up_sums += slots_.hidden_cols * kSumBytes;
    }
    group_.rows.up.push_back(make_row(banks_.up, input, call.biases.up, plan.biases.up, up_sums));
    group_.rows.down.push_back(make_row(banks_.down, slot + slots_.hidden_offset, call.biases.down,
                                        plan.biases.down, slot));
    const Dtype weight_dtype = plan.routing_weights.value_or(Dtype::kF32);
    group_.slots.push_back({plan.routing_weights
                                ? call.routing_weights + index * GetDtypeInfo(weight_dtype).bytes
                                : nullptr,
                            weight_dtype, plan.input});
  }

  const Projections<const Bank*>& banks_;
  const MlpSlots& slots_;
  uint8_t* scratch_;
  absl::FunctionRef<absl::Status(const MlpGroup&)> run_;
  MlpGroup group_;
};

}  // namespace

MlpSlots PlanMlpSlots(const Projections<const Bank*>& banks, absl::Span<const MlpCall> calls,
                      int64_t max_bytes) {
  int64_t term_count = 0;
  int64_t element_bytes = 0;
  for (const MlpCall& call : calls) {
    term_count += call.plan->rows * call.plan->top_k;
    element_bytes = std::max<int64_t>(element_bytes, GetDtypeInfo(call.plan->input).bytes);
  }
  const Grid& down = banks.down->layout().grid();
  const int64_t projection_count = calls.front().plan->gate_layout == GateLayout::kNone ? 1 : 2;
  const int64_t hidden_offset =
      RoundUp(std::max(projection_count * down.cols, down.rows) * kSumBytes, kSlotAlignment);
  const int64_t slot_bytes = hidden_offset + RoundUp(down.cols * element_bytes, kSlotAlignment);
  // A row that spans groups needs one slot for its partial sum and one for a term.
  return {std::clamp<int64_t>(std::min(term_count, max_bytes / slot_bytes), 2, kMaxGroupSize),
          slot_bytes, hidden_offset, down.cols, down.rows};
}

absl::Status ForEachMlpGroup(const Projections<const Bank*>& banks, absl::Span<const MlpCall> calls,
                             const MlpSlots& slots, uint8_t* scratch,
                             absl::FunctionRef<absl::Status(const MlpGroup&)> run) {
  MlpGroupBuilder builder(banks, slots, scratch, run);
  for (const MlpCall& call : calls) {
    for (int64_t row = 0; row < call.plan->rows; ++row) {
      NC_RETURN_IF_ERROR(builder.AddRow(call, row));
    }
  }
  return builder.Flush();
}

}  // namespace narrowcast

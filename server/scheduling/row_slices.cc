#include "server/scheduling/row_slices.h"

#include <algorithm>
#include <vector>

#include "narrowcast/status_macros.h"

namespace narrowcast::server {
namespace {

constexpr int64_t kCpuSliceMultiplyAdds = int64_t{1} << 34;
constexpr int64_t kGpuSliceMultiplyAdds = int64_t{1} << 43;
// Enough rows to amortize reading and decoding a matrix.
constexpr int64_t kMinSliceRowsPerMatrix = 512;

// `row_multiply_adds` is the work for one activation row and one expert.
int64_t CountRowSlices(int64_t row_count, int64_t top_k, int64_t row_multiply_adds,
                       int64_t matrix_count, bool is_cpu) {
  const int64_t multiply_adds = is_cpu ? kCpuSliceMultiplyAdds : kGpuSliceMultiplyAdds;
  const int64_t slice_output_rows =
      std::max(multiply_adds / std::max<int64_t>(row_multiply_adds, 1),
               kMinSliceRowsPerMatrix * matrix_count);
  return std::max<int64_t>(std::min(row_count * top_k / slice_output_rows, row_count), 1);
}

// The activation rows of one slice.
struct RowSlice {
  RowSlice(int64_t total_rows, int64_t slice_index, int64_t slice_count)
      : first_row(total_rows / slice_count * slice_index +
                  std::min(slice_index, total_rows % slice_count)),
        row_count(total_rows / slice_count + (slice_index < total_rows % slice_count ? 1 : 0)) {}

  // Returns the byte offset of the slice in a matrix with `cols` columns.
  int64_t GetOffset(int64_t cols, Dtype dtype) const {
    return first_row * cols * GetDtypeInfo(dtype).bytes;
  }

  std::vector<int32_t> CopyExperts(const std::vector<int32_t>& experts, int64_t top_k) const {
    if (experts.empty()) return {};
    const auto first_expert = experts.begin() + first_row * top_k;
    return {first_expert, first_expert + row_count * top_k};
  }

  int64_t first_row;
  int64_t row_count;
};

}  // namespace

int64_t CountLinearSlices(const LinearPlan& plan, const Grid& weights, bool is_cpu) {
  return CountRowSlices(plan.rows, plan.top_k, weights.rows * weights.cols, weights.matrix_count,
                        is_cpu);
}

int64_t CountMlpRowMultiplyAdds(const MlpPlan& plan, const Grid& down, int64_t input_cols) {
  const int64_t input_matrix_count = plan.gate_layout == GateLayout::kNone ? 1 : 2;
  return down.cols * (input_matrix_count * input_cols + down.rows);
}

int64_t CountMlpSlices(const MlpPlan& plan, const Grid& down, int64_t input_cols, bool is_cpu) {
  return CountRowSlices(plan.rows, plan.top_k, CountMlpRowMultiplyAdds(plan, down, input_cols),
                        down.matrix_count, is_cpu);
}

absl::Status RunLinearSlice(Backend& backend, const Bank& bank, const LinearCall& call,
                            int64_t slice_index, int64_t slice_count) {
  if (slice_count == 1) return backend.Linear(bank, {call});
  const LinearPlan& plan = *call.plan;
  const Grid& weights = bank.layout().grid();
  const RowSlice slice(plan.rows, slice_index, slice_count);
  NC_ASSIGN_OR_RETURN(const TensorSpec output,
                      TensorSpec::Create(plan.output.dtype(),
                                         {slice.row_count, plan.top_k, weights.rows}, "output"));
  const LinearPlan slice_plan{plan.input, output,
                              plan.bias,  slice.row_count,
                              plan.top_k, slice.CopyExperts(plan.experts, plan.top_k)};
  const LinearCall slice_call{
      &slice_plan, call.activations + slice.GetOffset(weights.cols, plan.input), call.bias,
      call.output + slice.GetOffset(plan.top_k * weights.rows, output.dtype())};
  return backend.Linear(bank, {slice_call});
}

absl::Status RunMlpSlice(Backend& backend, const Projections<const Bank*>& banks,
                         const MlpCall& call, int64_t slice_index, int64_t slice_count) {
  if (slice_count == 1) return backend.Mlp(banks, {call});
  const MlpPlan& plan = *call.plan;
  const int64_t output_cols = banks.down->layout().grid().rows;
  const RowSlice slice(plan.rows, slice_index, slice_count);
  NC_ASSIGN_OR_RETURN(
      const TensorSpec output,
      TensorSpec::Create(plan.output.dtype(), {slice.row_count, output_cols}, "output"));
  const MlpPlan slice_plan{.input = plan.input,
                           .output = output,
                           .gate_layout = plan.gate_layout,
                           .activation = plan.activation,
                           .biases = plan.biases,
                           .routing_weights = plan.routing_weights,
                           .rows = slice.row_count,
                           .top_k = plan.top_k,
                           .experts = slice.CopyExperts(plan.experts, plan.top_k)};
  MlpCall slice_call = call;
  slice_call.plan = &slice_plan;
  slice_call.activations += slice.GetOffset(banks.up->layout().grid().cols, plan.input);
  if (plan.routing_weights) {
    slice_call.routing_weights += slice.GetOffset(plan.top_k, *plan.routing_weights);
  }
  slice_call.output += slice.GetOffset(output_cols, output.dtype());
  return backend.Mlp(banks, {slice_call});
}

}  // namespace narrowcast::server

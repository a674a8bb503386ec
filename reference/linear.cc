#include <cmath>
#include <vector>

#include "narrowcast/element_error.h"
#include "narrowcast/reference.h"
#include "narrowcast/reference/codebook.h"
#include "scaled_tensor.h"
#include "sums.h"

namespace narrowcast::reference {
namespace {

Sum ComputeDotProduct(const double* activations, const std::vector<double>& weights, double bias) {
  Sum sum;
  for (size_t i = 0; i < weights.size(); ++i) {
    AddTerm(activations[i], weights[i], sum);
    sum.bounded &= std::abs(activations[i]) < 0x1p96;
  }
  AddTerm(bias, 1, sum);
  sum.bounded &= sum.magnitude < 0x1p127;
  return sum;
}

}  // namespace

absl::StatusOr<std::vector<Sum>> Linear(const LinearPlan& plan, const Layout& layout,
                                        const Planes& weights, const uint8_t* activations,
                                        const uint8_t* bias) {
  const Grid& grid = layout.grid();
  const FloatView activation_values(plan.input, activations);
  std::vector<double> inputs(plan.rows * grid.cols);
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = activation_values[i];

  std::vector<Sum> sums(plan.output.elements());
  std::vector<double> row;
  const ScaledTensor tensor(layout, weights);
  const ElementError error = tensor.ForEachValue([&](int64_t i, float weight) {
    row.push_back(weight);
    if (std::ssize(row) < grid.cols) return ElementErrorKind::kNone;
    const int64_t stacked_row = i / grid.cols;
    const double bias_value = plan.bias ? FloatView(*plan.bias, bias)[stacked_row] : 0;
    for (int64_t output_row = 0; output_row < plan.rows * plan.top_k; ++output_row) {
      if (!plan.experts.empty() && plan.experts[output_row] != stacked_row / grid.rows) continue;
      sums[output_row * grid.rows + stacked_row % grid.rows] =
          ComputeDotProduct(&inputs[output_row / plan.top_k * grid.cols], row, bias_value);
    }
    row.clear();
    return ElementErrorKind::kNone;
  });
  if (error.kind != ElementErrorKind::kNone) return MakeElementError(error, grid, {});
  return sums;
}

}  // namespace narrowcast::reference

// Evaluates Mlp in f64. Every intermediate is an interval that contains each value that a
// conforming implementation may compute.
#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>
#include <vector>

#include "narrowcast/element_error.h"
#include "narrowcast/reference.h"
#include "narrowcast/status_macros.h"
#include "scaled_tensor.h"
#include "sums.h"

namespace narrowcast::reference {
namespace {

// An infinite or NaN radius means that no error bound applies.
struct Interval {
  double center;
  double radius;
};

void AddUncertainTerm(const Interval& input, double factor, Sum& sum) {
  AddTerm(input.center, factor, sum);
  const double error = input.radius * std::abs(factor);
  sum.input_error += error;
  sum.magnitude += error;
}

class DenseProjection {
 public:
  static absl::StatusOr<DenseProjection> Create(const Projection& projection,
                                                std::optional<Dtype> bias) {
    DenseProjection result;
    if (projection.layout == nullptr) return result;
    const Grid& grid = result.grid_ = projection.layout->grid();
    const ElementError error =
        ScaledTensor(*projection.layout, projection.planes).ForEachValue([&](int64_t, float value) {
          result.weights_.push_back(value);
          return ElementErrorKind::kNone;
        });
    if (error.kind != ElementErrorKind::kNone) return MakeElementError(error, grid, {});
    result.biases_.resize(grid.matrix_count * grid.rows);
    for (size_t i = 0; bias && i < result.biases_.size(); ++i) {
      result.biases_[i] = FloatView(*bias, projection.bias)[i];
    }
    return result;
  }

  std::vector<Interval> Multiply(int64_t matrix, const std::vector<Interval>& inputs) const {
    std::vector<Interval> outputs;
    for (int64_t row = matrix * grid_.rows; row < (matrix + 1) * grid_.rows; ++row) {
      Sum sum;
      for (int64_t col = 0; col < grid_.cols; ++col) {
        AddUncertainTerm(inputs[col], weights_[row * grid_.cols + col], sum);
        sum.bounded &= std::abs(inputs[col].center) < 0x1p96;
      }
      AddTerm(biases_[row], 1, sum);
      sum.bounded &= sum.magnitude < 0x1p127;
      outputs.push_back({sum.value, sum.bounded ? GetTolerance(sum, Bound::kAnyData) : INFINITY});
    }
    return outputs;
  }

 private:
  Grid grid_ = {};
  std::vector<float> weights_;
  std::vector<double> biases_;
};

double EvaluateActivation(const Activation& activation, double g) {
  switch (activation.kind) {
    case ActivationKind::kSilu:
      return g / (1 + std::exp(-activation.alpha * g));
    case ActivationKind::kGelu:
      return g * std::erfc(-g / std::numbers::sqrt2) / 2;
    case ActivationKind::kGeluTanh: {
      const double argument = std::sqrt(2 / std::numbers::pi) * (g + 0.044715 * g * g * g);
      return g * (1 + std::tanh(argument)) / 2;
    }
    case ActivationKind::kRelu2:
      return g > 0 ? g * g : 0;
  }
  std::unreachable();
}

// `up` is null if the block has no gate, and `gate` is then the up projection.
Interval ComputeHidden(const Activation& activation, Dtype dtype, const Interval& gate,
                       const Interval* up) {
  constexpr double kMaxSlope = 1.13;  // Of every activation except kRelu2.
  const double limit = activation.limit;
  const double g = std::min(gate.center, limit);
  const double slope =
      activation.kind == ActivationKind::kRelu2 ? 2 * (std::abs(g) + gate.radius) : kMaxSlope;
  double value = EvaluateActivation(activation, g);
  double radius = slope * gate.radius + 0x1p-20 * std::max(std::abs(g), std::abs(value));
  if (up != nullptr) {
    const double factor = std::clamp(up->center, -limit, limit) + activation.up_offset;
    radius = radius * (std::abs(factor) + up->radius) + std::abs(value) * up->radius +
             0x1p-22 * std::abs(value * factor);
    value *= factor;
  }
  radius += 0x1p-126;
  if (!std::isfinite(value + radius)) return {0, INFINITY};
  const double low = RoundToDtype(value - radius, dtype);
  const double high = RoundToDtype(value + radius, dtype);
  return {(low + high) / 2, (high - low) / 2};
}

}  // namespace

absl::StatusOr<std::vector<Sum>> Mlp(const MlpPlan& plan, const MlpInputs& inputs) {
  const Projections<Projection>& projections = inputs.projections;
  NC_ASSIGN_OR_RETURN(const auto gate, DenseProjection::Create(projections.gate, plan.biases.gate));
  NC_ASSIGN_OR_RETURN(const auto up, DenseProjection::Create(projections.up, plan.biases.up));
  NC_ASSIGN_OR_RETURN(const auto down, DenseProjection::Create(projections.down, plan.biases.down));
  const int64_t cols = projections.up.layout->grid().cols;
  const Grid& down_grid = projections.down.layout->grid();

  std::vector<Sum> sums(plan.output.elements());
  for (int64_t term = 0; term < plan.rows * plan.top_k; ++term) {
    const int64_t row = term / plan.top_k;
    const int64_t expert = plan.experts.empty() ? 0 : plan.experts[term];
    if (expert == kSkippedExpert) continue;
    std::vector<Interval> x(cols);
    for (int64_t col = 0; col < cols; ++col) {
      x[col].center = FloatView(plan.input, inputs.activations)[row * cols + col];
    }
    const std::vector<Interval> g = gate.Multiply(expert, x);
    const std::vector<Interval> u = up.Multiply(expert, x);
    const auto get_operands = [&](int64_t i) -> std::pair<Interval, const Interval*> {
      if (plan.gate_layout == GateLayout::kNone) return {u[i], nullptr};
      if (plan.gate_layout == GateLayout::kSeparate) return {g[i], &u[i]};
      if (plan.gate_layout == GateLayout::kInterleaved) return {u[2 * i], &u[2 * i + 1]};
      return {u[i], &u[down_grid.cols + i]};
    };
    std::vector<Interval> hidden;
    for (int64_t i = 0; i < down_grid.cols; ++i) {
      const auto [gate_value, up_value] = get_operands(i);
      hidden.push_back(ComputeHidden(plan.activation, plan.input, gate_value, up_value));
    }
    const double weight =
        plan.routing_weights ? FloatView(*plan.routing_weights, inputs.routing_weights)[term] : 1;
    const std::vector<Interval> y = down.Multiply(expert, hidden);
    for (int64_t i = 0; i < down_grid.rows; ++i) {
      Sum& sum = sums[row * down_grid.rows + i];
      AddUncertainTerm(y[i], weight, sum);
      sum.bounded &= sum.magnitude < 0x1p127;
    }
  }
  return sums;
}

}  // namespace narrowcast::reference

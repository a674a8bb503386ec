#include "narrowcast/reference/calibrated.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <functional>
#include <numeric>
#include <optional>
#include <ranges>
#include <span>

#include "absl/strings/str_format.h"
#include "narrowcast/reference.h"
#include "narrowcast/status_macros.h"
#include "scaled_tensor.h"

namespace narrowcast::reference {
namespace {

using SquareMatrix = std::vector<std::vector<double>>;

SquareMatrix MakeZeroMatrix(size_t size) { return {size, std::vector<double>(size)}; }

absl::Status ValidateHessian(const SquareMatrix& h, double mean) {
  for (size_t i = 0; i < h.size(); ++i) {
    for (size_t j = 0; j < h.size(); ++j) {
      const double tolerance =
          0x1p-10 * std::sqrt((h[i][i] + mean * 0x1p-20) * (h[j][j] + mean * 0x1p-20));
      if (h[i][i] >= 0 && std::abs(h[i][j] - h[j][i]) <= tolerance) continue;
      return absl::InvalidArgumentError(
          absl::StrFormat("hessian must be finite and symmetric with a non-negative diagonal; see "
                          "row %d, column %d",
                          i, j));
    }
  }
  return absl::OkStatus();
}

std::vector<int64_t> OrderColumns(const SquareMatrix& h, int64_t group_cols) {
  const auto get_diagonal = [&](int64_t col) { return h[col][col]; };
  const std::vector columns(std::from_range, std::views::iota(int64_t{0}, std::ssize(h)));
  auto groups = columns | std::views::chunk(group_cols) |
                std::ranges::to<std::vector<std::vector<int64_t>>>();
  std::ranges::stable_sort(groups, std::greater(), [&](const std::vector<int64_t>& group) {
    return std::ranges::fold_left(group | std::views::transform(get_diagonal), 0.0, std::plus());
  });
  for (auto& group : groups) std::ranges::stable_sort(group, std::greater(), get_diagonal);
  return {std::from_range, groups | std::views::join};
}

// Returns the inverse of the upper triangular R for which h = R R^T, if h is positive definite.
std::optional<SquareMatrix> ComputeInverseFactor(const SquareMatrix& h) {
  const int64_t size = std::ssize(h);
  SquareMatrix r = MakeZeroMatrix(size);
  for (int64_t j = size - 1; j >= 0; --j) {
    for (int64_t i = j; i >= 0; --i) {
      double sum = h[i][j];
      for (int64_t k = j + 1; k < size; ++k) sum -= r[i][k] * r[j][k];
      if (i == j && !(sum > 0)) return std::nullopt;
      r[i][j] = i == j ? std::sqrt(sum) : sum / r[j][j];
    }
  }
  SquareMatrix inverse = MakeZeroMatrix(size);
  for (int64_t i = size - 1; i >= 0; --i) {
    inverse[i][i] = 1 / r[i][i];
    for (int64_t k = i + 1; k < size; ++k) {
      for (int64_t j = k; j < size; ++j) inverse[i][j] -= r[i][k] / r[i][i] * inverse[k][j];
    }
  }
  return inverse;
}

// Rounds `targets[index]` under `scale`, and updates the later targets. `targets` starts at the
// position `first`. Adds to `loss` and returns the code.
uint8_t RoundWithFeedback(const Format& format, const SquareMatrix& u, int64_t first,
                          std::span<double> targets, int64_t index, double scale, double& loss) {
  const Codebook& elements = *Codebook::Get(format.element);
  const auto code =
      static_cast<uint8_t>(elements.EncodeClamped(scale == 0 ? 0 : targets[index] / scale));
  const std::vector<double>& row = u[first + index];
  const double error = (targets[index] - elements.Decode(code) * scale) / row[first + index];
  for (int64_t i = index + 1; i < std::ssize(targets); ++i) targets[i] -= error * row[first + i];
  loss += error * error;
  return code;
}

// Returns the scale code with the least loss for the block `targets`, at the position `first`.
uint8_t SearchCalibratedScale(const Format& format, const SquareMatrix& u, int64_t first,
                              std::span<const double> targets, float global_scale) {
  std::vector<float> block;
  for (const double target : targets)
    block.push_back(std::clamp<double>(target, -FLT_MAX, FLT_MAX));
  const TensorSpec spec = TensorSpec::Create(Dtype::kF32, {std::ssize(block)}, "block").value();
  const QuantizeSettings settings{.scales_only = true,
                                  .has_input_global_scales = format.has_global_scale()};
  uint8_t initial = 0;
  Quantize(PlanQuantize(spec, format.name, settings).value(),
           reinterpret_cast<const uint8_t*>(block.data()),
           {nullptr, &initial, reinterpret_cast<uint8_t*>(&global_scale)})
      .IgnoreError();

  const auto compute_loss = [&](int code) {
    const float scale =
        global_scale * static_cast<float>(Codebook::Get(format.scale)->Decode(code));
    std::vector<double> copy(std::from_range, targets);
    double loss = 0;
    for (int64_t i = 0; i < std::ssize(copy); ++i) {
      RoundWithFeedback(format, u, first, copy, i, scale, loss);
    }
    return loss;
  };
  const bool is_e8m0 = format.scale == Dtype::kE8m0;
  std::vector<int> candidates = {initial};
  candidates.append_range(
      is_e8m0 ? std::views::iota(std::max(initial - 1, 0), std::min(initial + 1, 252) + 1)
              : std::views::iota(std::max(initial - 3, 0x08), std::min(initial + 7, 0x7E) + 1));
  return std::ranges::min(candidates, {}, compute_loss);
}

}  // namespace

absl::StatusOr<Hessian> Hessian::Create(const HessianPlan& plan, const uint8_t* data) {
  const int64_t size = plan.cols;
  Matrix h = MakeZeroMatrix(size);
  double mean = 0;
  for (int64_t i = 0; i < size; ++i) {
    if (plan.is_diagonal) h[i][i] = Load<float>(data, i);
    for (int64_t j = 0; !plan.is_diagonal && j < size; ++j)
      h[i][j] = Load<float>(data, i * size + j);
    mean += h[i][i] / static_cast<double>(size);
  }
  NC_RETURN_IF_ERROR(ValidateHessian(h, mean));

  Hessian result;
  result.order_ = OrderColumns(h, plan.group_cols);
  for (const bool is_diagonal : {mean == 0, true}) {
    result.damped_ = MakeZeroMatrix(size);
    for (int64_t i = 0; i < size; ++i) {
      for (int64_t j = 0; j < size; ++j) {
        if (i == j || !is_diagonal) result.damped_[i][j] = h[result.order_[i]][result.order_[j]];
      }
      result.damped_[i][i] += mean == 0 ? 1 : plan.damping * mean;
    }
    if (std::optional<Matrix> factor = ComputeInverseFactor(result.damped_)) {
      result.inverse_factor_ = *std::move(factor);
      break;
    }
  }
  return result;
}

absl::Status Hessian::Quantize(const CalibratedPlan& plan, const uint8_t* input,
                               const MutablePlanes& output) const {
  const QuantizePlan& base = plan.base;
  NC_RETURN_IF_ERROR(reference::Quantize(base, input, output));
  const Format& format = base.layout.format();
  const Grid& grid = base.layout.grid();
  const bool is_4_bit = format.codes_per_byte() == 2;
  const FloatView weights(base.input, input);
  const ScaledTensor tensor(base.layout, output);
  std::fill_n(output.codes, base.layout.code_bytes(), 0);
  for (int64_t row = 0; row < grid.matrix_count * grid.rows; ++row) {
    std::vector<double> targets;
    targets.reserve(order_.size());
    for (const int64_t col : order_) targets.push_back(weights[row * grid.cols + col]);
    for (int64_t position = 0; position < grid.cols; ++position) {
      const int64_t matrix = row / grid.rows;
      const Run run{.matrix = matrix,
                    .scale = grid.scale_index(matrix, row % grid.rows, order_[position])};
      if (is_4_bit && !base.has_input_scales && position % grid.block.cols == 0) {
        output.scales[run.scale] = SearchCalibratedScale(
            format, inverse_factor_, position,
            std::span(targets).subspan(position, grid.block.cols), tensor.GetScale(run).global);
      }
      const Scale scale = tensor.GetScale(run);
      double loss = 0;
      const uint8_t code = RoundWithFeedback(format, inverse_factor_, 0, targets, position,
                                             scale.global * scale.block, loss);
      const int64_t index = row * grid.cols + order_[position];
      output.codes[is_4_bit ? index / 2 : index] |= code << (is_4_bit ? index % 2 * 4 : 0);
    }
  }
  return ValidateWeights(base.layout, output, base.origin);
}

absl::StatusOr<double> Hessian::ComputeWeightedError(const CalibratedPlan& plan,
                                                     const uint8_t* input,
                                                     const Planes& output) const {
  const Layout& layout = plan.base.layout;
  std::vector<float> values(layout.grid().element_count());
  NC_RETURN_IF_ERROR(Dequantize(PlanDequantize(layout, Dtype::kF32).value(), output,
                                reinterpret_cast<uint8_t*>(values.data())));
  const FloatView weights(plan.base.input, input);
  double sum = 0;
  for (int64_t begin = 0; begin < std::ssize(values); begin += layout.grid().cols) {
    std::vector<double> errors;
    errors.reserve(order_.size());
    for (const int64_t col : order_) errors.push_back(weights[begin + col] - values[begin + col]);
    for (const auto& [error, row] : std::views::zip(errors, damped_)) {
      sum += error * std::inner_product(row.begin(), row.end(), errors.begin(), 0.0);
    }
  }
  return sum;
}

}  // namespace narrowcast::reference

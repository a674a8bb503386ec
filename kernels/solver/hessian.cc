#include "kernels/solver/hessian.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>
#include <span>
#include <utility>

#include "absl/strings/str_format.h"
#include "kernels/solver/cholesky.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::solver {
namespace {

// The limit on |H[i, j] - H[j, i]| / sqrt(H[i, i] * H[j, j]), far above the error of an f32 sum.
constexpr float kSymmetryTolerance = 0x1p-10F;

absl::Status MakeNonfiniteError(int64_t row, int64_t col, float value) {
  return absl::InvalidArgumentError(
      absl::StrFormat("hessian must be finite, got %g at row %d, column %d; accumulate it in f32 "
                      "from finite inputs",
                      value, row, col));
}

absl::StatusOr<std::vector<double>> ReadDiagonal(const HessianBuffer& buffer) {
  const HessianPlan& plan = buffer.plan();
  const auto* elements = reinterpret_cast<const float*>(buffer.data());
  std::vector<double> diagonal(plan.cols);
  for (int64_t i = 0; i < plan.cols; ++i) {
    const float value = elements[plan.is_diagonal ? i : i * plan.cols + i];
    if (!std::isfinite(value)) return MakeNonfiniteError(i, i, value);
    if (value < 0) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "hessian must have a non-negative diagonal, as a sum of x x^T does; got %g in column %d",
          value, i));
    }
    diagonal[i] = value;
  }
  return diagonal;
}

// The caller's row-major matrix is the transpose of `matrix`.
absl::Status MakePairError(const Matrix& matrix, int64_t i, int64_t j) {
  if (!std::isfinite(matrix[j, i])) return MakeNonfiniteError(i, j, matrix[j, i]);
  if (!std::isfinite(matrix[i, j])) return MakeNonfiniteError(j, i, matrix[i, j]);
  return absl::InvalidArgumentError(absl::StrFormat(
      "hessian must be symmetric, got %.9g at row %d, column %d and %.9g at row %d, column %d; "
      "fill both triangles",
      matrix[j, i], i, j, matrix[i, j], j, i));
}

absl::Status CheckFiniteAndSymmetric(const Context& context, const Matrix& matrix,
                                     std::span<const double> diagonal, double mean) {
  constexpr int64_t kStripCols = 16;
  const int64_t size = matrix.cols;
  std::vector<float> roots(size);
  // The second term covers a diagonal element that underflowed.
  for (int64_t i = 0; i < size; ++i) roots[i] = std::sqrt(diagonal[i] + mean * 0x1p-20);
  return context.RunTasks(CeilDiv(size, kStripCols), size * size, [&](int64_t strip) {
    const int64_t begin = strip * kStripCols;
    const int64_t end = std::min(begin + kStripCols, size);
    for (int64_t j = begin; j < size; ++j) {
      for (int64_t i = begin; i < end; ++i) {
        // The comparison is also false if either element is not finite.
        if (std::abs(matrix[i, j] - matrix[j, i]) <= kSymmetryTolerance * roots[i] * roots[j]) {
          continue;
        }
        return MakePairError(matrix, i, j);
      }
    }
    return absl::OkStatus();
  });
}

// Sorts the groups by the sum of their diagonal elements, and the columns of each group by theirs.
// The sweep starts at the end, so it reaches the largest first, and the lower of two equal columns.
std::vector<int64_t> ComputeColumnOrder(std::span<const double> diagonal, int64_t group_cols) {
  std::vector<double> group_sums(diagonal.size() / group_cols);
  for (int64_t col = 0; col < std::ssize(diagonal); ++col) {
    group_sums[col / group_cols] += diagonal[col];
  }
  std::vector order(std::from_range, std::views::iota(int64_t{0}, std::ssize(diagonal)));
  std::ranges::sort(order, {}, [&](int64_t col) {
    return std::tuple(group_sums[col / group_cols], -(col / group_cols), diagonal[col], -col);
  });
  return order;
}

// Replaces each element [i, j] with the element [order[i], order[j]] times `factor`.
absl::Status PermuteAndScale(const Context& context, const Matrix& matrix,
                             std::span<const int64_t> order, double factor) {
  const int64_t size = matrix.cols;
  std::vector<bool> is_moved(size);
  std::vector<float> first_column(size);
  for (int64_t first = 0; first < size && !context.is_cancelled(); ++first) {
    if (is_moved[first]) continue;
    std::copy_n(&matrix[0, first], size, first_column.data());
    for (int64_t col = first; !is_moved[col]; col = order[col]) {
      const float* source = order[col] == first ? first_column.data() : &matrix[0, order[col]];
      std::copy_n(source, size, &matrix[0, col]);
      is_moved[col] = true;
    }
  }
  return context.RunTasks(size, size * size, [&](int64_t col) {
    const std::vector<float> source(&matrix[0, col], &matrix[0, col] + size);
    for (int64_t row = col; row < size; ++row) matrix[row, col] = source[order[row]] * factor;
    return absl::OkStatus();
  });
}

// Computes L in `matrix` and D in `factors.pivots`, which holds the damped diagonal. Returns false,
// with the pivots unchanged, if the damped matrix is not positive definite.
absl::StatusOr<bool> ComputeLdl(const Context& context, const Matrix& matrix, double mean,
                                HessianFactors& factors) {
  const int64_t size = matrix.cols;
  NC_RETURN_IF_ERROR(PermuteAndScale(context, matrix, factors.order, 1 / mean));
  for (int64_t i = 0; i < size; ++i) matrix[i, i] = factors.pivots[i];
  NC_ASSIGN_OR_RETURN(const bool is_factored, FactorCholesky(context, matrix));
  if (!is_factored) return false;
  NC_RETURN_IF_ERROR(context.RunTasks(size, size * size / 2, [&](int64_t col) {
    const float root = matrix[col, col];
    factors.pivots[col] = root * root;
    const float reciprocal = 1 / root;
    for (float& element : std::span(&matrix[col, col], size - col)) element *= reciprocal;
    return absl::OkStatus();
  }));
  return true;
}

}  // namespace

absl::StatusOr<std::unique_ptr<const FactoredHessian>> FactorHessian(const Context& context,
                                                                     HessianBuffer buffer) {
  const HessianPlan plan = buffer.plan();
  const Matrix matrix{reinterpret_cast<float*>(buffer.data()), plan.cols, plan.cols, plan.cols};
  NC_ASSIGN_OR_RETURN(const std::vector<double> diagonal, ReadDiagonal(buffer));
  const double mean = std::ranges::fold_left(diagonal, 0.0, std::plus()) / plan.cols;
  if (!plan.is_diagonal) {
    NC_RETURN_IF_ERROR(CheckFiniteAndSymmetric(context, matrix, diagonal, mean));
  }

  auto factors = std::make_unique<HessianFactors>();
  factors->hessian_plan = plan;
  factors->order = ComputeColumnOrder(diagonal, plan.group_cols);
  if (mean == 0) {
    factors->pivots.assign(plan.cols, 1);
    factors->used_fallback = HessianFallback::kUnweighted;
    return factors;
  }
  for (const int64_t col : factors->order) {
    factors->pivots.push_back(diagonal[col] / mean + plan.damping);
  }
  if (plan.is_diagonal) return factors;

  NC_ASSIGN_OR_RETURN(const bool is_factored, ComputeLdl(context, matrix, mean, *factors));
  if (!is_factored) {
    factors->used_fallback = HessianFallback::kDiagonal;
    return factors;
  }
  factors->lower = std::move(buffer);
  const auto is_mostly_damping = [&](float pivot) { return pivot < 2 * plan.damping; };
  if (2 * std::ranges::count_if(factors->pivots, is_mostly_damping) > plan.cols) {
    factors->used_fallback = HessianFallback::kDamping;
  }
  return factors;
}

}  // namespace narrowcast::solver

// Validates, reorders and factors a Hessian.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "kernels/solver/context.h"
#include "narrowcast/solver.h"

namespace narrowcast::solver {

// The Hessian, reordered, divided by the mean of its diagonal and damped, equals L D L^T, where L
// is unit lower triangular. The loss of a row with residuals r is then the sum over j of D[j] *
// (r[j] + the sum of r[i] * L[i, j] over i > j)^2, so the sweep runs from the last column to the
// first and needs no inverse.
struct HessianFactors final : FactoredHessian {
  const HessianPlan& plan() const override { return hessian_plan; }
  HessianFallback fallback() const override { return used_fallback; }

  // Returns L. Only the elements below its diagonal are valid.
  Matrix GetLower() const {
    const int64_t cols = hessian_plan.cols;
    return {reinterpret_cast<float*>(lower->data()), cols, cols, cols};
  }

  HessianPlan hessian_plan{};
  HessianFallback used_fallback = HessianFallback::kNone;
  std::vector<int64_t> order;          // The input column at each position.
  std::vector<float> pivots;           // D.
  std::optional<HessianBuffer> lower;  // Unset if L is the identity.
};

// Implements Solver::Factor. It may throw std::bad_alloc.
absl::StatusOr<std::unique_ptr<const FactoredHessian>> FactorHessian(const Context& context,
                                                                     HessianBuffer buffer);

}  // namespace narrowcast::solver

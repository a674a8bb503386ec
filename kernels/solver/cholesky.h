#pragma once

#include "absl/status/statusor.h"
#include "kernels/solver/context.h"

namespace narrowcast::solver {

// Replaces the lower triangle of `matrix` with its Cholesky factor, and leaves the upper triangle
// unspecified. Returns false if `matrix` is not positive definite. The tiles have a fixed size, so
// the result does not depend on the thread count.
absl::StatusOr<bool> FactorCholesky(const Context& context, const Matrix& matrix);

}  // namespace narrowcast::solver

// Quantizes the columns in turn, and compensates for each column's error in the remaining ones.
#pragma once

#include <cstdint>

#include "kernels/solver/context.h"
#include "kernels/solver/hessian.h"

namespace narrowcast::solver {

int64_t GetSweepBytes(const Grid& grid, int thread_count);

// `output` must hold the result of `plan`. The sweep replaces its codes, and the scales of a 4-bit
// format unless they are inputs.
absl::Status RunSweep(const Context& context, const QuantizePlan& plan,
                      const HessianFactors& hessian, const uint8_t* input,
                      const MutablePlanes& output);

}  // namespace narrowcast::solver

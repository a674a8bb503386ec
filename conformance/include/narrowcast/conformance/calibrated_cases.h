// The cases of Rule::kCalibrated. Its bytes depend on the order of summation, so a result is judged
// by its weighted error.
#pragma once

#include <cstdint>
#include <vector>

#include "narrowcast/conformance/suite.h"
#include "narrowcast/conformance/test_data.h"

namespace narrowcast::conformance {

// The limit on an implementation's weighted error, as a multiple of the reference's.
inline constexpr double kMaxWeightedErrorRatio = 1.05;

// Returns the cases "calibrated/FORMAT/NAME", which call Implementation::QuantizeCalibrated.
std::vector<Case> MakeCalibratedCases();

// Returns the sum of x x^T, in f32, over random inputs with correlated columns of unequal variance.
Tensor MakeRandomHessian(Random& random, int64_t cols, int64_t input_count);

}  // namespace narrowcast::conformance

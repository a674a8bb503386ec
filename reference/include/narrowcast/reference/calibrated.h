// Rule::kCalibrated in f64, and the weighted error by which an implementation of it is judged.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "narrowcast/calibrated_plan.h"

namespace narrowcast::reference {

// A Hessian after damping and any fallback. Construction takes cols^3 operations.
class Hessian {
 public:
  // Returns INVALID_ARGUMENT unless `data` is finite and symmetric, with a non-negative diagonal.
  static absl::StatusOr<Hessian> Create(const HessianPlan& plan, const uint8_t* data);

  // Has the contract of reference::Quantize for `plan.base`.
  absl::Status Quantize(const CalibratedPlan& plan, const uint8_t* input,
                        const MutablePlanes& output) const;

  // Returns the sum of e H e^T over the rows e of the difference between `input` and `output`, or
  // the validation error of `output`.
  absl::StatusOr<double> ComputeWeightedError(const CalibratedPlan& plan, const uint8_t* input,
                                              const Planes& output) const;

 private:
  using Matrix = std::vector<std::vector<double>>;

  Hessian() = default;

  // The columns in the order of quantization. Both matrices are indexed by position in it.
  std::vector<int64_t> order_;
  Matrix damped_;
  Matrix inverse_factor_;  // The upper triangular U for which U^T U is the inverse of `damped_`.
};

}  // namespace narrowcast::reference

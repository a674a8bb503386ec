// Validated descriptions of a Hessian and of a Quantize call with Rule::kCalibrated. Each Plan
// function reports INVALID_ARGUMENT with the field and the violated constraint.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "narrowcast/plan.h"

namespace narrowcast {

inline constexpr float kDefaultDamping = 0.01F;

// A Hessian H is the sum of x x^T over a layer's inputs x. The rule minimizes the sum of e H e^T
// over the rows e of the quantization error.
struct HessianPlan {
  int64_t cols;
  bool is_diagonal;  // Whether only the diagonal is given.
  // The number of adjacent columns that stay adjacent in the solver's column order: the block width
  // of a 4-bit format, and 1 for an FP8 format.
  int64_t group_cols;
  float damping;  // The fraction of the diagonal's mean that is added to the diagonal.

  int64_t bytes() const { return (is_diagonal ? 1 : cols) * cols * int64_t{sizeof(float)}; }
};

// `hessian` is f32, of shape `[cols, cols]`, or `[cols]` for the diagonal alone. The result serves
// `format` and every FP8 format. `damping` is from 2^-20 to 1024.
absl::StatusOr<HessianPlan> PlanHessian(const TensorSpec& hessian, std::string_view format,
                                        std::optional<float> damping = std::nullopt);

// PlanQuantize rejects Rule::kCalibrated, so no QuantizePlan has it and no Backend receives it.
//
// Rows are independent, so a tensor may be split between any two rows, but not within a row. The
// global scale, and the scales of an FP8 format, are those of the default rule. If they span
// chunks, the caller computes them with that rule and `scales_only`, and supplies them to each
// chunk.
struct CalibratedPlan {
  QuantizePlan base;  // The same call with the format's default rule.
};

// `settings.rule` is Rule::kCalibrated or unset, and `settings.scales_only` is false. All matrices
// of a stack share the Hessian.
absl::StatusOr<CalibratedPlan> PlanCalibratedQuantize(const TensorSpec& input,
                                                      std::string_view format,
                                                      const HessianPlan& hessian,
                                                      const QuantizeSettings& settings = {});

}  // namespace narrowcast

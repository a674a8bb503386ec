// The implementation under test: a server, a backend or a directory of results.
#pragma once

#include <cstdint>
#include <functional>

#include "absl/status/statusor.h"
#include "narrowcast/calibrated_plan.h"
#include "narrowcast/layout.h"
#include "narrowcast/plan.h"
#include "narrowcast/reference.h"

namespace narrowcast::conformance {

// Runs Linear on loaded weights. It must not outlive the weights or the `Implementation`.
using LinearFunction = std::function<absl::Status(
    const LinearPlan& plan, const uint8_t* activations, const uint8_t* bias, uint8_t* output)>;

// Each method has the contract of the `Backend` method of the same name.
class Implementation {
 public:
  virtual ~Implementation() = default;

  virtual absl::Status Quantize(const QuantizePlan& plan, const uint8_t* input,
                                const MutablePlanes& output) = 0;
  // Factors `hessian` and runs one call; see solver.h. Only the calibrated cases call it.
  virtual absl::Status QuantizeCalibrated(const CalibratedPlan& /*plan*/,
                                          const HessianPlan& /*hessian_plan*/,
                                          const uint8_t* /*hessian*/, const uint8_t* /*input*/,
                                          const MutablePlanes& /*output*/) {
    return absl::UnimplementedError("this implementation does not have the rule calibrated");
  }
  virtual absl::Status Dequantize(const DequantizePlan& plan, const Planes& input,
                                  uint8_t* output) = 0;
  virtual absl::Status Cast(const CastPlan& plan, const uint8_t* input, uint8_t* output) = 0;
  virtual absl::StatusOr<LinearFunction> Load(const Layout& layout, const Planes& planes) = 0;
  // Loads the weights, which are valid, and runs one call.
  virtual absl::Status Mlp(const MlpPlan& plan, const reference::MlpInputs& inputs,
                           uint8_t* output) = 0;

  // Called instead of each valid call that a filter excludes.
  virtual void SkipCall() {}

  // If true, an error must equal the reference's. If false, only its code and index must match.
  virtual bool has_same_error_text() const { return true; }
};

}  // namespace narrowcast::conformance

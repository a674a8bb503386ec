// Detects out-of-bounds reads and writes, and any dependence on buffer alignment.
#pragma once

#include <cstdint>

#include "narrowcast/conformance/implementation.h"
#include "narrowcast/conformance/test_data.h"

namespace narrowcast {

// Passes `inner` a copy of each buffer. Each copy is randomly placed: aligned to a cache line, at
// an odd address, or directly before a guard page. A write outside a copy, or to an input, fails
// the test. The copies of the weights are unmapped when Load returns.
class GuardedImplementation : public conformance::Implementation {
 public:
  GuardedImplementation(conformance::Implementation& inner, uint64_t seed)
      : inner_(inner), random_(seed, "placement") {}

  absl::Status Quantize(const QuantizePlan& plan, const uint8_t* input,
                        const MutablePlanes& output) override;
  absl::Status Dequantize(const DequantizePlan& plan, const Planes& input,
                          uint8_t* output) override;
  absl::Status Cast(const CastPlan& plan, const uint8_t* input, uint8_t* output) override;
  absl::StatusOr<conformance::LinearFunction> Load(const Layout& layout,
                                                   const Planes& planes) override;
  absl::Status Mlp(const MlpPlan& plan, const reference::MlpInputs& inputs,
                   uint8_t* output) override;

 private:
  conformance::Implementation& inner_;
  conformance::Random random_;
};

}  // namespace narrowcast

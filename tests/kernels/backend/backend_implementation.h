// Adapts a Backend to the conformance suite's Implementation interface.
#pragma once

#include <memory>
#include <utility>

#include "gtest/gtest.h"
#include "narrowcast/backend.h"
#include "narrowcast/conformance/implementation.h"
#include "narrowcast/status_macros.h"

namespace narrowcast {

class BackendImplementation : public conformance::Implementation {
 public:
  explicit BackendImplementation(Backend& backend) : backend_(backend) {}

  absl::Status Quantize(const QuantizePlan& plan, const uint8_t* input,
                        const MutablePlanes& output) override {
    return backend_.Quantize(plan, input, output);
  }
  absl::Status Dequantize(const DequantizePlan& plan, const Planes& input,
                          uint8_t* output) override {
    return backend_.Dequantize(plan, input, output);
  }
  absl::Status Cast(const CastPlan& plan, const uint8_t* input, uint8_t* output) override {
    return backend_.Cast(plan, input, output);
  }
  // Also fails the current test unless ValidateWeights returns the same status as Load.
  absl::StatusOr<conformance::LinearFunction> Load(const Layout& layout,
                                                   const Planes& planes) override {
    absl::StatusOr<std::unique_ptr<Bank>> loaded = backend_.Load(layout, planes);
    EXPECT_EQ(backend_.ValidateWeights(layout, planes), loaded.status());
    NC_ASSIGN_OR_RETURN(const std::shared_ptr<Bank> bank, std::move(loaded));
    return [this, bank](const LinearPlan& plan, const uint8_t* activations, const uint8_t* bias,
                        uint8_t* output) {
      return backend_.Linear(*bank, {LinearCall{&plan, activations, bias, output}});
    };
  }
  absl::Status Mlp(const MlpPlan& plan, const reference::MlpInputs& inputs,
                   uint8_t* output) override {
    const auto& [gate, up, down] = inputs.projections;
    std::unique_ptr<Bank> gate_bank;
    if (gate.layout != nullptr) {
      NC_ASSIGN_OR_RETURN(gate_bank, backend_.Load(*gate.layout, gate.planes));
    }
    NC_ASSIGN_OR_RETURN(const auto up_bank, backend_.Load(*up.layout, up.planes));
    NC_ASSIGN_OR_RETURN(const auto down_bank, backend_.Load(*down.layout, down.planes));
    return backend_.Mlp({gate_bank.get(), up_bank.get(), down_bank.get()},
                        {MlpCall{&plan,
                                 inputs.activations,
                                 inputs.routing_weights,
                                 {gate.bias, up.bias, down.bias},
                                 output}});
  }

 private:
  Backend& backend_;
};

}  // namespace narrowcast

// Conformance of any server that implements narrowcast.v1, using only its public RPCs.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "narrowcast/client.h"
#include "narrowcast/conformance/implementation.h"
#include "narrowcast/conformance/suite.h"

namespace narrowcast::conformance {

// Calls a server through the SDK, and drops each bank when its function is destroyed. After an
// UNAVAILABLE or DEADLINE_EXCEEDED error, later calls return that error immediately.
class ServerImplementation : public Implementation {
 public:
  explicit ServerImplementation(Client client) : client_(std::move(client)) {}

  absl::Status Quantize(const QuantizePlan& plan, const uint8_t* input,
                        const MutablePlanes& output) override;
  absl::Status QuantizeCalibrated(const CalibratedPlan& plan, const HessianPlan& hessian_plan,
                                  const uint8_t* hessian, const uint8_t* input,
                                  const MutablePlanes& output) override;
  absl::Status Dequantize(const DequantizePlan& plan, const Planes& input,
                          uint8_t* output) override;
  absl::Status Cast(const CastPlan& plan, const uint8_t* input, uint8_t* output) override;
  absl::StatusOr<LinearFunction> Load(const Layout& layout, const Planes& planes) override;
  absl::Status Mlp(const MlpPlan& plan, const reference::MlpInputs& inputs,
                   uint8_t* output) override;

  bool has_same_error_text() const override { return false; }

 private:
  absl::Status TryCall(const std::function<absl::Status()>& call);
  // Adds the settings of `plan` to `options`.
  absl::Status CallQuantize(const QuantizePlan& plan, const uint8_t* input,
                            const MutablePlanes& output, QuantizeOptions options);
  // The bank is dropped when the result is destroyed.
  absl::StatusOr<std::shared_ptr<RemoteBank>> LoadBank(const Layout& layout, const Planes& planes);

  Client client_;
  absl::Status connection_error_;
};

// Returns the numeric cases, and cases that send raw RPCs to the server at `address`.
std::vector<Case> MakeServerCases(const std::string& address, const Credentials& credentials = {});

}  // namespace narrowcast::conformance

// An implementation that converts each call to named tensors and a manifest entry.
#pragma once

#include <cstdint>
#include <functional>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "narrowcast/conformance/implementation.h"
#include "narrowcast/safetensors.h"

namespace narrowcast::conformance {

using Json = nlohmann::ordered_json;

struct RecordedCall {
  Json entry;  // The call's entry in the manifest.
  std::vector<StoredTensor> inputs;
  std::vector<StoredTensor> outputs;  // Initialized with the reference's results.
  std::vector<uint8_t*> buffers;      // The writable memory of each output.
};

// Runs each call on the reference. If that succeeds, passes the call to `handler`, which may
// overwrite the outputs, and returns its status. Tensor names start with the index of their call.
class DirectoryImplementation : public Implementation {
 public:
  using Handler = std::function<absl::Status(const RecordedCall&)>;

  explicit DirectoryImplementation(Handler handler) : handler_(std::move(handler)) {}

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
  // A call has the same index under every filter.
  void SkipCall() override { ++call_count_; }

 private:
  Handler handler_;
  int64_t call_count_ = 0;
};

}  // namespace narrowcast::conformance

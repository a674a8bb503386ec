// The interface to the CPU and CUDA kernels.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "narrowcast/layout.h"
#include "narrowcast/mlp_plan.h"
#include "narrowcast/plan.h"

namespace narrowcast {

// Validated weights, repacked for the backend that loaded them and usable only with that backend. A
// bank is immutable, and must not outlive its backend.
class Bank {
 public:
  virtual ~Bank() = default;

  const Layout& layout() const { return layout_; }

 protected:
  explicit Bank(Layout layout) : layout_(std::move(layout)) {}

 private:
  Layout layout_;
};

// One request in a batched multiplication. `bias` is read only if `plan` has a bias.
struct LinearCall {
  const LinearPlan* plan;
  const uint8_t* activations;
  const uint8_t* bias;
  uint8_t* output;
};

// One request in a batched Mlp call. `biases` and `routing_weights` are read only if `plan` has
// them.
struct MlpCall {
  const MlpPlan* plan;
  const uint8_t* activations;
  const uint8_t* routing_weights;
  Projections<const uint8_t*> biases;
  uint8_t* output;
};

// Keeps host memory pinned until it is destroyed. It must not outlive the memory or its backend,
// and must outlive every call that uses the memory.
class HostMemoryPin {
 public:
  virtual ~HostMemoryPin() = default;
};

struct Device {
  std::string kind;  // "cpu" or "cuda".
  std::string name;  // A display name, such as "AVX2, 2 threads".
};

// Every method is thread-safe and returns after its output is written. Buffers are host memory of
// the sizes in the plan, at any alignment. An output must not overlap an input.
//
// An invalid element is INVALID_ARGUMENT (see element_error.h), and an allocation failure is
// RESOURCE_EXHAUSTED. After any failure, the contents of the outputs are unspecified.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual Device device() const = 0;

  // With `plan.has_input_scales` or `plan.has_input_global_scales`, that plane of `output` is read
  // and not written, and the call fails if the result would fail ValidateWeights.
  virtual absl::Status Quantize(const QuantizePlan& plan, const uint8_t* input,
                                const MutablePlanes& output) = 0;

  virtual absl::Status Dequantize(const DequantizePlan& plan, const Planes& input,
                                  uint8_t* output) = 0;

  virtual absl::Status Cast(const CastPlan& plan, const uint8_t* input, uint8_t* output) = 0;

  // Returns the element error that Load would return, without allocating a bank.
  virtual absl::Status ValidateWeights(const Layout& layout, const Planes& planes) = 0;

  // Returns an upper bound on the memory of a bank with this layout.
  virtual int64_t GetBankBytes(const Layout& layout) const = 0;

  // Validates and repacks weights. `layout` must have passed CheckBank. `planes` is not retained.
  virtual absl::StatusOr<std::unique_ptr<Bank>> Load(const Layout& layout,
                                                     const Planes& planes) = 0;

  // Runs `calls`, each planned for `bank.layout()`, as one multiplication. The bits of an output
  // row depend only on its activations, its bias and the bank.
  virtual absl::Status Linear(const Bank& bank, absl::Span<const LinearCall> calls) = 0;

  // Runs `calls`, each planned for the layouts of `banks`, together. Their plans must have equal
  // gate layouts and activations. The bits of an output row depend only on that row's inputs and
  // the weights.
  virtual absl::Status Mlp(const Projections<const Bank*>& banks,
                           absl::Span<const MlpCall> calls) = 0;

  // Lets the device copy to and from a writable, long-lived range of host memory with no staging
  // copy. Returns null if the backend has no use for that, the driver rejects the range, or the
  // pinned total would exceed its limit. Calls on the memory give the same results either way.
  virtual std::unique_ptr<HostMemoryPin> PinHostMemory(uint8_t* /*memory*/, int64_t /*bytes*/) {
    return nullptr;
  }
};

}  // namespace narrowcast

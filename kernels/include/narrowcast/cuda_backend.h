// The CUDA kernels. This header needs no CUDA toolkit.
#pragma once

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "narrowcast/backend.h"

struct CUstream_st;  // cudaStream_t is a pointer to this type.

namespace narrowcast {

// Runs calls on device memory, in the order of the caller's stream, without copying tensors. The
// methods have Backend's semantics, but return once the work is enqueued. A pointer that is not
// 16-byte aligned is INVALID_ARGUMENT. The expert indices of a plan remain host data.
//
// Quantize, Dequantize, Cast, Linear and Mlp can be captured in a CUDA graph, up to 4096 codec
// calls per queue. A graph uses the queue's memory, so it must not be launched after the queue is
// destroyed, and its launches must be ordered with the queue's stream and with the queue's other
// graphs.
//
// A queue is not thread-safe, and must not outlive its stream or its backend. Its destructor waits
// for the stream.
class CudaQueue {
 public:
  virtual ~CudaQueue() = default;

  virtual absl::Status Quantize(const QuantizePlan& plan, const uint8_t* input,
                                const MutablePlanes& output) = 0;
  virtual absl::Status Dequantize(const DequantizePlan& plan, const Planes& input,
                                  uint8_t* output) = 0;
  virtual absl::Status Cast(const CastPlan& plan, const uint8_t* input, uint8_t* output) = 0;
  virtual absl::Status Linear(const Bank& bank, absl::Span<const LinearCall> calls) = 0;
  virtual absl::Status Mlp(const Projections<const Bank*>& banks,
                           absl::Span<const MlpCall> calls) = 0;

  // Also does the work of Finish, because the weights must be validated before it returns a bank.
  virtual absl::StatusOr<std::unique_ptr<Bank>> Load(const Layout& layout,
                                                     const Planes& planes) = 0;

  // Synchronizes the stream, and returns the first element error since the previous Finish. A queue
  // tracks up to 256 pending codec calls; the next call blocks until those have completed.
  // Errors of graph replays are included, after those of direct calls. Finish and Load return
  // FAILED_PRECONDITION while the stream is capturing.
  virtual absl::Status Finish() = 0;
};

// The methods inherited from Backend take host memory. Every method and destructor, including those
// of queues and banks, makes the backend's device the thread's current device. After the CUDA
// context is lost, every call returns UNAVAILABLE.
class CudaBackend : public Backend {
 public:
  // Returns the amount of device memory that is currently unallocated.
  virtual absl::StatusOr<int64_t> GetFreeBytes() = 0;

  // Returns whether the buffer lies within one range that PinHostMemory has pinned.
  virtual bool IsPinned(const uint8_t* memory, int64_t bytes) const = 0;

  // `stream` must belong to this backend's device, and must not be capturing. A backend and its
  // queues can share banks.
  virtual absl::StatusOr<std::unique_ptr<CudaQueue>> OpenQueue(CUstream_st* stream) = 0;
};

struct CudaOptions {
  int device = 0;
  // Called once, by the call that detects a lost context. Recovery requires a new process.
  std::function<void(const absl::Status&)> on_lost;
  // If false, a GPU of compute capability 9.0 multiplies with the mma.sync kernels of other GPUs.
  bool use_wgmma = true;
  // The limit on the total that PinHostMemory pins. Pinned pages cannot be swapped or reclaimed.
  int64_t max_pinned_bytes = int64_t{4} << 30;
  // If false, each temporary buffer is a separate allocation, so that a sanitizer can check bounds.
  bool reuse_buffers = true;
};

// Returns FAILED_PRECONDITION, with the cause, if the GPU is absent or unsupported by this build.
absl::StatusOr<std::unique_ptr<CudaBackend>> MakeCudaBackend(CudaOptions options = {});

}  // namespace narrowcast

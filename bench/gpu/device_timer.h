// Times calls on device memory.
#pragma once

#include "absl/status/statusor.h"
#include "narrowcast/bench/spec.h"
#include "narrowcast/cuda_backend.h"

namespace narrowcast::bench {

// The cost of one call.
struct Timing {
  double seconds;
  int64_t bytes;  // Bytes read and written. For a device-memory multiplication, only weights count.
};

// Returns the median time per call over several replays of a CUDA graph of consecutive calls, so
// that launch cost is excluded. Calls rotate through copies of their data to avoid L2 hits.
absl::StatusOr<Timing> TimeOnDevice(CudaBackend& backend, const Spec& spec);

}  // namespace narrowcast::bench

// A repeatable backend call and its buffers.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "absl/status/statusor.h"
#include "narrowcast/backend.h"
#include "narrowcast/bench/spec.h"

namespace narrowcast::bench {

// Several times the size of a last-level cache.
inline constexpr int64_t kRotationBytes = 384 << 20;

// Returns the number of copies of a `bytes`-byte buffer to cycle through. The count is capped
// because very small buffers would also be cached in real use.
constexpr int64_t GetCopyCount(int64_t bytes) {
  return std::min<int64_t>(CeilDiv(kRotationBytes, bytes), 512);
}

// The minimum work of one call.
struct Cost {
  double elements = 0;
  double read_bytes = 0;
  double written_bytes = 0;
  double flops = 0;
};

struct Workload {
  Cost cost;
  // Successive calls cycle through copies of the data that total kRotationBytes.
  std::function<absl::Status()> run;
};

// Returns seeded routings for an mlp case, for successive calls to cycle through. Each holds
// `spec.top_k` distinct, uniformly drawn experts for each of `spec.m` rows. A dense case has one
// empty routing.
std::vector<std::vector<int32_t>> MakeRoutings(const Spec& spec);

// `backend` must outlive the result.
absl::StatusOr<Workload> MakeWorkload(Backend& backend, const Spec& spec);

}  // namespace narrowcast::bench

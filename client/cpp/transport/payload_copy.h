// Moves payloads between the caller's memory and protobuf messages.
#pragma once

#include <string_view>

#include "absl/strings/cord.h"
#include "absl/synchronization/mutex.h"
#include "client/cpp/operations/tiling.h"
#include "client/cpp/transport/channel.h"
#include "narrowcast/values.h"

namespace narrowcast::client {

inline std::string_view AsStringView(ByteView bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// Wraps the caller's memory in Cords without a copy. gRPC may hold a Cord after its RPC has ended,
// so the destructor waits until all of them are released.
class ExternalCordTracker {
 public:
  ExternalCordTracker(const Channel& channel, absl::Time deadline)
      : channel_(channel), deadline_(deadline) {}
  ~ExternalCordTracker();

  absl::Cord WrapAsCord(ByteView bytes);
  absl::Cord WrapAsCord(ByteView plane, const StridedRange& range);

 private:
  const Channel& channel_;
  const absl::Time deadline_;
  absl::Mutex mutex_;
  int64_t cord_count_ = 0;
};

// Copies `range` of `plane` to the contiguous `destination`.
void GatherRange(const uint8_t* plane, const StridedRange& range, uint8_t* destination);

// Copies `payload` into `range` of `plane`. Fails with INTERNAL if their sizes differ.
absl::Status ScatterPayload(const absl::Cord& payload, ByteSpan plane, const StridedRange& range);

// Like ScatterPayload, but keeps the maximum of each pair of unsigned `width`-byte integers.
absl::Status ScatterMax(const absl::Cord& payload, ByteSpan plane, const StridedRange& range,
                        int width);

}  // namespace narrowcast::client

// Transfers the payloads of a call inline, through a staging region, or in place in a SharedBuffer.
#pragma once

#include <atomic>
#include <initializer_list>
#include <memory>
#include <string>
#include <vector>

#include "client/cpp/transport/payload_copy.h"
#include "client/cpp/transport/region_pool.h"

namespace narrowcast::client {

struct TransferStats {
  std::atomic<int64_t> message_bytes = 0;
  std::atomic<int64_t> staged_bytes = 0;
  std::atomic<int64_t> in_place_bytes = 0;
  std::atomic<int64_t> streamed_calls = 0;
  std::atomic<int64_t> socket_calls = 0;
};

struct RegisteredRegion {
  std::shared_ptr<Region> region;
  std::string id;  // The region's id at the start of the call.
  bool has_output = false;
};

// The transfer state of one call. It is not thread-safe, and must outlive its ChunkBuffers.
struct Transfer {
  bool is_shared() const { return staging.region || !buffers.empty(); }

  int64_t chunk_bytes;  // The target for the payloads of a request plus its response.
  std::vector<RegisteredRegion> buffers;
  RegisteredRegion staging;
  std::vector<ByteSpan> free_slots;  // Slices of `staging`; each chunk in flight holds one.
  bool has_pending_writes = false;   // Whether a request ended without a response.
};

// The payloads of one request and its response. Each is in place if possible, otherwise in the
// chunk's staging slot if it fits, otherwise inline. `slice` is set in the first two cases.
class ChunkBuffers {
 public:
  struct OutputMode {
    bool discard = false;
    int max_reduce_width = 0;  // If nonzero, the output is merged by ScatterMax with this width.
  };

  // `cords` must outlive the request.
  ChunkBuffers(Transfer& transfer, ExternalCordTracker& cords, TransferStats& stats);
  ChunkBuffers(const ChunkBuffers&) = delete;
  ChunkBuffers& operator=(const ChunkBuffers&) = delete;
  ~ChunkBuffers();

  // Returns the inline payload, which is empty if `slice` was set.
  absl::Cord AddInput(ByteView plane, const StridedRange& range, v1::Place* slice);
  absl::Cord AddInput(ByteView plane, v1::Place* slice) {
    return AddInput(plane, {0, 1, std::ssize(plane), std::ssize(plane)}, slice);
  }
  void AddOutput(ByteSpan plane, const StridedRange& range, v1::Place* slice,
                 OutputMode mode = {false, 0});

  int64_t GetOutputBytes() const;

  // `payloads` are the response's inline payloads, in the order of the AddOutput calls.
  absl::Status CopyOutputs(std::initializer_list<absl::Cord> payloads) const;

  // Records whether the server may still be processing the request.
  void set_pending(bool pending) { pending_ = pending; }

 private:
  struct Output {
    ByteSpan plane;
    StridedRange range;
    OutputMode mode;
    ByteView staged;
    bool in_place;
  };

  bool ReferenceInPlace(ByteView plane, const StridedRange& range, v1::Place* slice,
                        bool is_output);
  ByteSpan AllocateInSlot(int64_t bytes, v1::Place* slice);  // Empty if the payload is inline.

  Transfer& transfer_;
  ExternalCordTracker& cords_;
  TransferStats& stats_;
  ByteSpan slot_;
  int64_t used_bytes_ = 0;
  std::vector<Output> outputs_;
  bool pending_ = false;
};

}  // namespace narrowcast::client

#include "client/cpp/transport/payload_copy.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_format.h"
#include "narrowcast/platform/stream_copy.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::client {

ExternalCordTracker::~ExternalCordTracker() {
  const auto is_released = [this] { return cord_count_ == 0; };
  channel_.WaitUntilDone(deadline_, [&](absl::Time wait_deadline) {
    const absl::MutexLock lock(mutex_);
    return mutex_.AwaitWithDeadline(absl::Condition(&is_released), wait_deadline);
  });
}

absl::Cord ExternalCordTracker::WrapAsCord(ByteView bytes) {
  const auto update_count = [this](int delta) {
    const absl::MutexLock lock(mutex_);
    cord_count_ += delta;
  };
  update_count(+1);
  return absl::MakeCordFromExternal(AsStringView(bytes), [update_count] { update_count(-1); });
}

absl::Cord ExternalCordTracker::WrapAsCord(ByteView plane, const StridedRange& range) {
  constexpr int64_t kMinZeroCopyBytes = 512;  // gRPC copies shorter fragments.
  const auto [offset, rows, row_bytes, stride] = range.CoalesceRows();
  absl::Cord payload;
  for (int64_t row = 0; row < rows; ++row) {
    const ByteView bytes = plane.subspan(offset + row * stride, row_bytes);
    row_bytes < kMinZeroCopyBytes ? payload.Append(AsStringView(bytes))
                                  : payload.Append(WrapAsCord(bytes));
  }
  return payload;
}

void GatherRange(const uint8_t* plane, const StridedRange& range, uint8_t* destination) {
  const auto [offset, rows, row_bytes, stride] = range.CoalesceRows();
  for (int64_t row = 0; row < rows; ++row) {
    std::copy_n(plane + offset + row * stride, row_bytes, destination + row * row_bytes);
  }
}

absl::Status ScatterPayload(const absl::Cord& payload, ByteSpan plane, const StridedRange& range) {
  if (payload.size() != static_cast<size_t>(range.bytes())) {
    return absl::InternalError(absl::StrFormat("the response payload has %d bytes, expected %d",
                                               payload.size(), range.bytes()));
  }
  const auto [offset, rows, row_bytes, stride] = range.CoalesceRows();
  int64_t copied_bytes = 0;
  for (std::string_view fragment : payload.Chunks()) {
    while (!fragment.empty()) {
      const int64_t col = copied_bytes % row_bytes;
      const int64_t length = std::min<int64_t>(std::ssize(fragment), row_bytes - col);
      const auto* source = reinterpret_cast<const uint8_t*>(fragment.data());
      uint8_t* destination = plane.data() + offset + copied_bytes / row_bytes * stride + col;
      if (std::ssize(plane) >= kStreamBytes) {
        StreamCopy(source, length, destination);
      } else {
        std::memcpy(destination, source, length);
      }
      fragment.remove_prefix(length);
      copied_bytes += length;
    }
  }
  FinishStreaming();
  return absl::OkStatus();
}

absl::Status ScatterMax(const absl::Cord& payload, ByteSpan plane, const StridedRange& range,
                        int width) {
  const auto [offset, rows, row_bytes, stride] = range;
  Bytes values(range.bytes());
  NC_RETURN_IF_ERROR(
      ScatterPayload(payload, absl::MakeSpan(values), {0, rows, row_bytes, row_bytes}));
  for (int64_t i = 0; i < range.bytes(); i += width) {
    uint8_t* destination = plane.data() + offset + i / row_bytes * stride + i % row_bytes;
    uint32_t current = 0;
    uint32_t candidate = 0;
    std::memcpy(&current, destination, width);
    std::memcpy(&candidate, &values[i], width);
    if (candidate > current) std::memcpy(destination, &candidate, width);
  }
  return absl::OkStatus();
}

}  // namespace narrowcast::client

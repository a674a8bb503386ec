#include "narrowcast/platform/stream_copy.h"

#include <algorithm>
#include <cstring>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace narrowcast {

#ifdef __x86_64__

void StreamCopy(const uint8_t* source, int64_t bytes, uint8_t* destination) {
  constexpr int64_t kCacheLineBytes = 64;
  const auto head = std::min(
      static_cast<int64_t>(-reinterpret_cast<uintptr_t>(destination) % kCacheLineBytes), bytes);
  const int64_t tail = bytes - (bytes - head) % kCacheLineBytes;
  if (head > 0) std::memcpy(destination, source, head);
  // All loads of a line precede its stores. On Intel cores, a load that has the page offset of a
  // pending store stalls until the partial line is flushed. That happens for a page-aligned
  // `source` and a `destination` from malloc, and makes the copy over 20 times slower.
  for (int64_t i = head; i < tail; i += kCacheLineBytes) {
    constexpr int kVectorCount = kCacheLineBytes / sizeof(__m128i);
    const auto* input = reinterpret_cast<const __m128i*>(source + i);
    auto* output = reinterpret_cast<__m128i*>(destination + i);
    __m128i line[kVectorCount];
    for (int v = 0; v < kVectorCount; ++v) line[v] = _mm_loadu_si128(input + v);
    for (int v = 0; v < kVectorCount; ++v) _mm_stream_si128(output + v, line[v]);
  }
  if (tail < bytes) std::memcpy(destination + tail, source + tail, bytes - tail);
}

void FinishStreaming() { _mm_sfence(); }

#else

// Arm cores detect sequential writes of whole cache lines, and bypass the cache automatically.
void StreamCopy(const uint8_t* source, int64_t bytes, uint8_t* destination) {
  std::copy_n(source, bytes, destination);
}
void FinishStreaming() {}

#endif

}  // namespace narrowcast

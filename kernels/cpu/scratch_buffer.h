#pragma once

#include <algorithm>
#include <cstdint>

#include "narrowcast/platform/memory_mapping.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::cpu {

// Page-aligned scratch memory for one call. A thread retains up to `kRetainedBytes` between calls,
// because page faults would dominate a small call. Each `Owner` has separate retained memory, and
// may have one live ScratchBuffer per thread.
template <typename Owner, int64_t kRetainedBytes>
class ScratchBuffer {
 public:
  // The result has unspecified contents, and is valid until the next call or the destructor.
  absl::StatusOr<uint8_t*> Reserve(int64_t bytes) {
    // The small mapping avoids allocating a huge page for a thread that makes only small calls.
    constexpr int64_t kSmallBytes = 256 << 10;
    thread_local MemoryMapping small;
    thread_local MemoryMapping large;
    const bool is_small = bytes <= kSmallBytes;
    MemoryMapping& mapping = is_small ? small : bytes <= kRetainedBytes ? large : oversize_;
    if (mapping == nullptr || mapping.get_deleter().bytes < bytes) {
      NC_ASSIGN_OR_RETURN(mapping,
                          MapAnonymous(is_small ? kSmallBytes : std::max(bytes, kRetainedBytes)));
    }
    return mapping.get();
  }

 private:
  MemoryMapping oversize_;
};

}  // namespace narrowcast::cpu

// Conversions between an NVFP4 global scale and the reciprocal that compressed-tensors stores.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace narrowcast::checkpoint {

// Returns whether dividing by the stored 1 / `global` yields the same bf16 values as multiplying by
// `global`. Up to a power of two, a block scale is one of eight values and a code is 1 or 1.5.
inline bool IsReciprocalSafe(float global) {
  const auto to_bf16 = [](float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  const float stored = 1 / global;
  for (int scale = 8; scale < 16; ++scale) {
    for (const float code : {1.0F, 1.5F}) {
      if (to_bf16(code * (scale / stored)) != to_bf16(code * (global * scale))) return false;
    }
  }
  return 1 / stored == global;
}

// Returns the largest scale up to `global` for which IsReciprocalSafe holds. Lowering a scale by a
// few ulps adds no error, since the largest block scale clamps to its limit.
inline float LowerToReciprocalSafe(float global) {
  if (!std::isfinite(1 / global)) return 0;
  while (!IsReciprocalSafe(global)) global = std::nextafter(global, 0.0F);
  return global;
}

}  // namespace narrowcast::checkpoint

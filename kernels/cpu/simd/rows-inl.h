// PlanarLinear's per-row input and output: packing activations and storing sums.
#if defined(NC_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NC_ROWS_INL_H
#undef NC_ROWS_INL_H
#else
#define NC_ROWS_INL_H
#endif

#include "kernels/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace narrowcast::cpu::HWY_NAMESPACE {

template <Dtype kInput, typename Packed>
void PackActivations(const uint8_t* HWY_RESTRICT input, int64_t cols, float prescale,
                     uint8_t* HWY_RESTRICT packed, int64_t chunk_stride) {
  for (int64_t first = 0; first < cols; first += kChunkCols, packed += chunk_stride) {
    const int64_t count = std::min(kChunkCols, cols - first);
    int64_t i = 0;
    // These levels convert an f16 in one instruction, and the result is never subnormal.
    if constexpr (kInput == Dtype::kF16 && HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2) {
      for (; i + kF32Lanes <= count; i += kF32Lanes) {
        const F32 values = LoadDense<kInput>(input + (first + i) * sizeof(uint16_t));
        StoreBytes(hn::Mul(values, hn::Set(kF32, prescale)), packed + i * sizeof(float), false);
      }
    }
    for (; i < count; ++i) {
      const float x = codec::Decode<kInput>(codec::LoadAt<codec::Raw<kInput>>(input, first + i));
      // Subnormals are flushed to zero, which the error bound allows, because they slow multiplies.
      const float flushed = codec::MagnitudeBits(x) < codec::MagnitudeBits(0x1p-126F) ? 0 : x;
      codec::StoreAt<Packed>(packed, i,
                             codec::Bits(flushed * prescale) >> (32 - 8 * sizeof(Packed)));
    }
    if (count % 2 != 0) codec::StoreAt<Packed>(packed, count, 0);
  }
}

inline void PackF32(const LinearRow& row, int64_t cols, float prescale, uint8_t* packed,
                    int64_t chunk_stride) {
  codec::VisitDense(row.input_dtype, []<Dtype kInput>(codec::DtypeTag<kInput>) {
    return &PackActivations<kInput, uint32_t>;
  })(row.activations, cols, prescale, packed, chunk_stride);
}

inline void PackBf16(const LinearRow& row, int64_t cols, float prescale, uint8_t* packed,
                     int64_t chunk_stride) {
  PackActivations<Dtype::kBf16, uint16_t>(row.activations, cols, prescale, packed, chunk_stride);
}

// The dot product instruction flushes subnormal sums to zero, which violates the error bound. A
// bf16 of at least 2^-97 is a multiple of 2^-104 and every code is a multiple of 2^-22, so no sum
// of their products is subnormal.
inline bool CanUseBf16Dot(const LinearRow& row, int64_t cols) {
  if (row.input_dtype != Dtype::kBf16) return false;
  uint16_t min_bits = UINT16_MAX;  // Holds bits - 1, so that zero wraps to the maximum.
  for (int64_t i = 0; i < cols; ++i) {
    min_bits =
        std::min<uint16_t>(min_bits, (codec::LoadAt<uint16_t>(row.activations, i) & 0x7FFF) - 1);
  }
  return min_bits + 1U >= codec::Bits(0x1p-97F) >> 16;
}

// Rounds `count` values to `dtype`, and stores them at index `first` of `output`.
inline void StoreRounded(const float* values, int64_t count, Dtype dtype, uint8_t* output,
                         int64_t first) {
  codec::VisitDense(dtype, [&]<Dtype kOutput>(codec::DtypeTag<kOutput>) HWY_ATTR {
    const float* HWY_RESTRICT source = values;
    uint8_t* HWY_RESTRICT target = output + first * codec::Traits<kOutput>::kBytes;
    for (int64_t i = 0, end = count; i < end; ++i) {
      codec::StoreAt<codec::Raw<kOutput>>(target, i, codec::Encode<kOutput>(source[i]).raw);
    }
  });
}

// Adds the bias to `count` sums, and rounds and stores them at output index `first`.
inline void StoreSums(const LinearRow& row, int64_t first, int64_t count,
                      float* HWY_RESTRICT sums) {
  if (row.bias != nullptr) {
    codec::VisitDense(row.bias_dtype, [&]<Dtype kBias>(codec::DtypeTag<kBias>) HWY_ATTR {
      const uint8_t* HWY_RESTRICT bias = row.bias;
      for (int64_t i = 0, end = count, offset = first; i < end; ++i) {
        sums[i] += codec::Decode<kBias>(codec::LoadAt<codec::Raw<kBias>>(bias, offset + i));
      }
    });
  }
  StoreRounded(sums, count, row.output_dtype, row.output, first);
}

}  // namespace narrowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

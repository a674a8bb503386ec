// Writes and reads the panels that PanelBank describes. A panel's rows fill four f32 vectors. Each
// column pair decodes to four vectors, in which a lane holds one row's two weights as bf16.
#if defined(NC_PANEL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NC_PANEL_INL_H
#undef NC_PANEL_INL_H
#else
#define NC_PANEL_INL_H
#endif

#include "kernels/cpu/simd/decode-inl.h"

HWY_BEFORE_NAMESPACE();
namespace narrowcast::cpu::HWY_NAMESPACE {

inline constexpr int64_t kPanelRows = kVectorBytes;

// Calls `visit` on the constants 0 to kCount - 1. The compiler reliably keeps an array of vectors
// in registers only if every index is a constant.
template <int kCount, typename Visit>
HWY_INLINE void Unroll(const Visit& visit) {
  if constexpr (kCount > 1) Unroll<kCount - 1>(visit);
  visit(std::integral_constant<int, kCount - 1>());
}

// AVX-512 decodes 4-bit codes with a permutation, which reads only the low bits of each index. In
// a column pair, nibble 4 * column + i of each 32-bit lane holds that lane's code of vector i.
template <int kBits>
inline constexpr bool kDecodesByPermutation = HWY_ARCH_X86 && kVectorBytes == 64 && kBits == 4;

// Returns the row whose pair of codes is stored at `slot`, so that decoded rows are in order.
template <int kBits>
constexpr int64_t GetRowIndex(int64_t slot) {
  constexpr int64_t kHalf = kPanelRows / 2;
  if (kDecodesByPermutation<kBits>)
    return (slot % 2 * 2 + slot / kHalf) * kF32Lanes + slot % kHalf / 2;
  return (slot / kHalf * 2 + slot / 4 % 2) * kF32Lanes + slot % kHalf / 8 * 4 + slot % 4;
}

// Returns the stored position of byte `index` of the slots. For a permutation, the two middle bytes
// of each lane are swapped, so that each 16-bit half holds one column.
template <int kBits>
constexpr int64_t GetBytePosition(int64_t index) {
  return kDecodesByPermutation<kBits> ? (index & ~3) | (index >> 1 & 1) | (index & 1) << 1 : index;
}

// 4-bit codes use the 8-bit layout, with the second vector stored in the high nibbles of the first.
template <int kBits>
void RepackPanel(const uint8_t* codes, int64_t rows, int64_t cols, uint8_t* panel) {
  const hn::Full128<uint16_t> d;
  const int64_t row_bytes = cols * kBits / 8;
  const auto load_pairs = [&](int64_t slot, int64_t col) HWY_ATTR {
    const uint8_t* source = codes + GetRowIndex<kBits>(slot) * row_bytes + col * kBits / 8;
    if constexpr (kBits == 8) return LoadBytes(d, source);
    const auto bytes = hn::PromoteTo(d, hn::LoadU(hn::Full64<uint8_t>(), source));
    return hn::And(hn::Or(bytes, hn::ShiftLeft<4>(bytes)), hn::Set(d, 0x0F0F));
  };
  constexpr int64_t kSlots = kPanelRows * kBits / 8;
  int64_t col = 0;
  for (; rows == kPanelRows && col + 16 <= cols; col += 16) {
    for (int64_t slot = 0; slot < kSlots; slot += 8) {
      hn::Vec<decltype(d)> vectors[8];
      for (int i = 0; i < 8; ++i) {
        vectors[i] = load_pairs(slot + i, col);
        if constexpr (kBits == 4)
          vectors[i] = hn::Or(vectors[i], hn::ShiftLeft<4>(load_pairs(slot + i + kSlots, col)));
      }
      TransposeBlocks(d, vectors);
      for (int i = 0; i < 8; ++i) {
        if constexpr (kDecodesByPermutation<kBits>) {
          const U8 positions = MakeByteTable([](uint32_t j) { return GetBytePosition<kBits>(j); });
          vectors[i] = hn::TableLookupBytes(vectors[i], hn::ResizeBitCast(d, positions));
        }
        hn::Store(vectors[i], d,
                  reinterpret_cast<uint16_t*>(panel) + (col / 2 + i) * kSlots + slot);
      }
    }
  }
  for (int64_t slot = 0; slot < kPanelRows; ++slot) {
    const uint8_t* row = codes + std::min(GetRowIndex<kBits>(slot), rows) * row_bytes;
    for (int64_t i = col; GetRowIndex<kBits>(slot) < rows && i < cols; ++i) {
      const int code = row[i * kBits / 8] >> (i * kBits % 8) & ((1 << kBits) - 1);
      panel[GetBytePosition<kBits>((i / 2 * kSlots + slot % kSlots) * 2 + i % 2)] |=
          code << (slot / kSlots * 4);
    }
  }
}

// Returns the byte offset of the even column `col` in a panel.
template <Dtype kElement>
constexpr int64_t GetCodeOffset(int64_t col) {
  return col * (kPanelRows * codec::Traits<kElement>::kBits / 8);
}

// A register tile uses every register. Without the asm statement, GCC reorders the products and
// moves accumulators between registers until some spill.
HWY_INLINE F32 MultiplyAdd(F32 activations, F32 weights, F32 sum) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum.raw) : "v"(activations.raw), "v"(weights.raw));
  return sum;
#else
  return hn::MulAdd(activations, weights, sum);
#endif
}

// Returns the values of the 16 codes, repeated to fill a vector of f32 or, for uint16_t, of bf16.
template <Dtype kElement, typename Bits = uint32_t>
HWY_INLINE F32 LoadCodeValues() {
  HWY_ALIGN static constexpr auto kValues = [] {
    std::array<Bits, kVectorBytes / sizeof(Bits)> values{};
    for (uint32_t i = 0; i < values.size(); ++i) {
      values[i] = codec::Bits(codec::Decode<kElement>(i % 16)) >> (32 - 8 * sizeof(Bits));
    }
    return values;
  }();
  return hn::BitCast(kF32, hn::Load(hn::ScalableTag<Bits>(), kValues.data()));
}

// Decodes the lowest nibble of each lane with a table from LoadCodeValues. These use intrinsics
// because Highway's lookups do not allow an index to have high bits set.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
HWY_INLINE F32 PermuteNibbles(F32 table, U32 lanes) {
  return F32{_mm512_permutexvar_ps(lanes.raw, table.raw)};
}
HWY_INLINE U32 PermuteNibbles(F32 table, U16 lanes) {
  return U32{_mm512_permutexvar_epi16(lanes.raw, hn::BitCast(kU16, table).raw)};
}
#else
F32 PermuteNibbles(F32 table, U32 lanes);
U32 PermuteNibbles(F32 table, U16 lanes);
#endif

// Calls `visit(i, pairs)` on the four vectors of the pair of columns at `codes`.
template <Dtype kElement, typename Visit>
HWY_INLINE void DecodePairs(const uint8_t* codes, const Visit& visit) {
  if constexpr (kDecodesByPermutation<codec::Traits<kElement>::kBits>) {
    const F32 table = LoadCodeValues<kElement, uint16_t>();
    const U16 lanes = LoadBytes(kU16, codes);
    return Unroll<4>(
        [&](auto i) HWY_ATTR { visit(i, PermuteNibbles(table, hn::ShiftRight<4 * i>(lanes))); });
  }
  Unroll<2>([&](auto half) HWY_ATTR {
    constexpr bool kHasNibbles = codec::Traits<kElement>::kBits == 4;
    U8 vector = hn::Load(kU8, codes + (kHasNibbles ? 0 : half * kVectorBytes));
    if (kHasNibbles)
      vector = half == 0 ? hn::And(vector, hn::Set(kU8, 15)) : hn::ShiftRight<4>(vector);
    const auto [lower, upper] = DecodeCodes<kElement>(vector);
    visit(std::integral_constant<int, 2 * half>(), hn::BitCast(kU32, lower));
    visit(std::integral_constant<int, 2 * half + 1>(), hn::BitCast(kU32, upper));
  });
}

// Decodes a panel's scales as codec::DecodeScale does. An e4m3 scale must have no sign bit.
template <Dtype kScale>
HWY_INLINE F32 LoadScales(const uint8_t* scales, int64_t index, float multiplier) {
  F32 values;
  if constexpr (kScale == Dtype::kE4m3) {
    using T = codec::Traits<kScale>;
    const I32 codes = LoadIntegers<uint8_t>(scales + index);
    values = hn::Mul(hn::BitCast(kF32, hn::ShiftLeft<23 - T::kMantissaBits>(codes)),
                     hn::Set(kF32, codec::Exp2(127 - T::kBias)));
  } else {
    values = LoadDense<kScale>(scales + index * codec::Traits<kScale>::kBytes);
  }
  return hn::Mul(values, hn::Set(kF32, multiplier));
}

// A range of at most kChunkCols columns, and its position relative to the blocks.
struct Chunk {
  int64_t first_col;
  int64_t cols;
  int64_t block;            // The block index of `first_col`.
  int64_t block_remaining;  // The number of columns from `first_col` to the end of that block.
  int64_t block_cols;
};

template <typename Visit>
HWY_INLINE void ForEachChunk(const Panel& panel, const Visit& visit) {
  Chunk chunk{0, 0, 0, panel.block_cols, panel.block_cols};
  for (; chunk.first_col < panel.cols; chunk.first_col += kChunkCols) {
    chunk.cols = std::min(kChunkCols, panel.cols - chunk.first_col);
    visit(chunk);
    for (chunk.block_remaining -= kChunkCols; chunk.block_remaining <= 0; ++chunk.block) {
      chunk.block_remaining += chunk.block_cols;
    }
  }
}

// Calls `visit(run, begin, end)` for the intersection of `chunk` with each block.
template <typename Visit>
HWY_INLINE void ForEachRun(const Chunk& chunk, const Visit& visit) {
  int64_t end = chunk.block_remaining;
  for (int64_t begin = 0, run = 0; begin < chunk.cols;
       begin = end, end += chunk.block_cols, ++run) {
    visit(run, begin, std::min(end, chunk.cols));
  }
}

}  // namespace narrowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

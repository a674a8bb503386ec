// Multiplies a few activation rows by 4-bit panels with AVX-512, decoding the weights in registers.
// Each sum has the same order of operations as in SumChunk of simd/linear.cc.
#if defined(NC_NIBBLE_LINEAR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NC_NIBBLE_LINEAR_INL_H
#undef NC_NIBBLE_LINEAR_INL_H
#else
#define NC_NIBBLE_LINEAR_INL_H
#endif

#include "kernels/cpu/simd/panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace narrowcast::cpu::HWY_NAMESPACE {

// The number of accumulators that leaves registers for the weights, the table and an activation.
inline constexpr int kNibbleAccumulators = 24;

// The operands of one register tile.
struct NibbleTile {
  const float* activations;  // The tile's first row, in a batch packed as [chunk][row][kChunkCols].
  int64_t batch_rows;
  int64_t vector_count;  // The number of vectors of each panel to compute: 2 or 4.
  float* sums;           // [row][panel][kPanelRows]
};

// Computes kVectors vectors of kPanels panels for kRows rows in each pass over a chunk.
template <Dtype kElement, Dtype kScale, int kRows, int kPanels, int kVectors>
HWY_FLATTEN HWY_NOINLINE void MultiplyNibbleTile(const Panel& panel_ref, const NibbleTile tile) {
  static_assert(kRows * kPanels * kVectors <= kNibbleAccumulators);
  constexpr int64_t kBlockCols = std::ranges::find_if(kFormats, [](const Format& format) {
                                   return format.element == kElement && format.scale == kScale;
                                 })->block.cols;
  constexpr int64_t kStepCols = 4;
  constexpr int64_t kStepBytes = GetCodeOffset<kElement>(kStepCols);
  // The prefetch distance, which must be a multiple of the block size.
  constexpr int64_t kPrefetchCols = kPanels > 2 ? 64 : 128;
  const Panel first = panel_ref;
  const F32 table = LoadCodeValues<kElement>();

  const auto add_block = [&](int64_t col, const float* activations, int64_t first_vector) HWY_ATTR {
    F32 partial[kRows * kPanels * kVectors];
    Unroll<kRows * kPanels * kVectors>([&](auto i) HWY_ATTR { partial[i.value] = hn::Zero(kF32); });
    // Near the end of the columns, the prefetches move on to the start of the next panels.
    const bool wraps = col + kPrefetchCols >= first.cols;
    const int64_t prefetch_offset =
        GetCodeOffset<kElement>(kPrefetchCols) + first_vector / 2 * kCacheLineBytes +
        (wraps ? kPanels * first.code_stride - GetCodeOffset<kElement>(first.cols) : 0);
    const uint8_t* codes = first.codes + GetCodeOffset<kElement>(col) + first_vector / 2;
    const uint8_t* const end = codes + GetCodeOffset<kElement>(kBlockCols);
#pragma GCC unroll 1
    do {
      Unroll<kStepCols>([&](auto j) HWY_ATTR {
        Unroll<kPanels>([&](auto panel) HWY_ATTR {
          const uint8_t* pair = codes + panel * first.code_stride + GetCodeOffset<kElement>(j & ~1);
          if constexpr (j % (8 / kVectors) == 0) hwy::Prefetch(pair + prefetch_offset);
          F32 weights[kVectors];
          // An unaligned load replaces a shift by whole bytes, which would compete with the
          // multiply-adds. The bytes that it reads past the last code are the bank's scales.
          Unroll<kVectors / 2>([&](auto i) HWY_ATTR {
            const U32 lanes = LoadBytes(kU32, pair + j % 2 * 2 + i);
            weights[2 * i.value] = PermuteNibbles(table, lanes);
            weights[2 * i.value + 1] = PermuteNibbles(table, hn::ShiftRight<4>(lanes));
          });
          Unroll<kRows>([&](auto row) HWY_ATTR {
            const F32 activation = hn::Set(kF32, activations[row * kChunkCols + j]);
            Unroll<kVectors>([&](auto i) HWY_ATTR {
              F32& sum = partial[(row.value * kPanels + panel.value) * kVectors + i.value];
              sum = MultiplyAdd(activation, weights[i.value], sum);
            });
          });
        });
      });
      codes += kStepBytes;
      activations += kStepCols;
    } while (codes != end);

    // This stops GCC from caching the sums in registers, which would spill the accumulators.
    float* sums = tile.sums + first_vector * kF32Lanes;
    asm volatile("" : "+r"(sums));
    Unroll<kPanels>([&](auto panel) HWY_ATTR {
      const uint8_t* scales =
          first.scales + panel * first.scale_stride + col * (kPanelRows / kBlockCols);
      hwy::Prefetch(
          scales + kPrefetchCols / kBlockCols * kPanelRows +
          (wraps ? kPanels * first.scale_stride - first.cols / kBlockCols * kPanelRows : 0));
      Unroll<kVectors>([&](auto i) HWY_ATTR {
        const F32 scale =
            LoadScales<kScale>(scales, (first_vector + i) * kF32Lanes, first.scale_multiplier);
        Unroll<kRows>([&](auto row) HWY_ATTR {
          constexpr int kIndex = row.value * kPanels + panel.value;
          float* sum = sums + kIndex * kPanelRows + i * kF32Lanes;
          hn::Store(hn::MulAdd(partial[kIndex * kVectors + i.value], scale, hn::Load(kF32, sum)),
                    kF32, sum);
        });
      });
    });
  };

  for (int64_t chunk = 0; chunk < first.cols; chunk += kChunkCols) {
    const float* activations = tile.activations + chunk * tile.batch_rows;
    for (int64_t vector = 0; vector < (kVectors == 4 ? 4 : tile.vector_count); vector += kVectors) {
      for (int64_t col = chunk; col < std::min(chunk + kChunkCols, first.cols); col += kBlockCols) {
        add_block(col, activations + (col - chunk), vector);
      }
    }
  }
}

// Selects the tile shape for `rows` rows of one panel. `rows` must be from 1 to kRows.
template <Dtype kElement, Dtype kScale, int kRows = kNibbleAccumulators / 2>
void MultiplyNibbleRows(const Panel& panel, int64_t rows, const NibbleTile& tile) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return MultiplyNibbleRows<kElement, kScale, kRows - 1>(panel, rows, tile);
  }
  constexpr int kVectors = 4 * kRows <= kNibbleAccumulators ? 4 : 2;
  // With fewer rows, two vectors have too few accumulators to be faster than four.
  if constexpr (kVectors == 4 && kRows >= 3) {
    if (tile.vector_count == 2)
      return MultiplyNibbleTile<kElement, kScale, kRows, 1, 2>(panel, tile);
  }
  MultiplyNibbleTile<kElement, kScale, kRows, 1, kVectors>(panel, tile);
}

// Adds the products of `count` rows and `panel_count` panels to `sums`. `panel_count` is 1, or a
// power of two whose product with `count` is at most 4.
template <Dtype kElement, Dtype kScale>
void MultiplyNibbles(const Panel& panel, int64_t panel_count, const float* packed, int64_t count,
                     float* sums) {
  if (panel_count > 1) {
    const auto multiply = panel_count == 4 ? MultiplyNibbleTile<kElement, kScale, 1, 4, 4>
                          : count == 1     ? MultiplyNibbleTile<kElement, kScale, 1, 2, 4>
                                           : MultiplyNibbleTile<kElement, kScale, 2, 2, 4>;
    return multiply(panel, {packed, count, 4, sums});
  }
  const int64_t vector_count = panel.row_count() <= kPanelRows / 2 ? 2 : 4;
  for (int64_t first = 0; first < count;) {
    const int64_t rows = CeilDiv(count - first, CeilDiv(count - first, kNibbleAccumulators / 2));
    MultiplyNibbleRows<kElement, kScale>(
        panel, rows, {packed + first * kChunkCols, count, vector_count, sums + first * kPanelRows});
    first += rows;
  }
}

}  // namespace narrowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

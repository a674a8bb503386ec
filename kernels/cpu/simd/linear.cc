// PlanarLinear on panels. Small batches decode weights in registers; larger ones decode each chunk
// once into cache. Both accumulate in SumChunk, so a row's bits do not depend on the batch.
#include <algorithm>
#include <bit>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd/linear.cc"
#include "hwy/foreach_target.h"

#include "kernels/cpu/simd/nibble_linear-inl.h"
#include "kernels/cpu/simd/panel-inl.h"
#include "kernels/cpu/simd/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace narrowcast::cpu::HWY_NAMESPACE {
namespace {

// The row count whose accumulators, activations and one weight vector fill the registers.
constexpr int kTileRows = HWY_ARCH_ARM_A64 || kVectorBytes == 64 ? 6 : 3;
constexpr bool kHasBf16Dot = HWY_ARCH_X86 && HWY_NATIVE_DOT_BF16;
constexpr int64_t kPrefetchBytes = 1024;
// With more rows, it is faster to decode each chunk once into cache.
constexpr int64_t kMaxNibbleRows = 24;

// On AVX2, shifts compete for execution ports with the shuffles of decoding, while a multiplier is
// idle. The empty asm statement stops the compiler from converting the multiply to a shift.
HWY_INLINE U32 ShiftLeft16(U32 pairs) {
#if HWY_TARGET == HWY_AVX2
  U32 factor = hn::Set(kU32, 1 << 16);
  asm("" : "+x"(factor.raw));
  return hn::Mul(pairs, factor);
#else
  return hn::ShiftLeft<16>(pairs);
#endif
}

// The two multiplication methods. A lane of Weights and a 32-bit word of packed activations each
// hold kCols columns. `GetWeights(decoded, word)` extracts the weights of one word from `decoded`.
struct F32Fma {
  using Weights = F32;
  static constexpr int kCols = 1;

  static HWY_INLINE F32 GetWeights(F32 decoded, int /*word*/) { return decoded; }
  static HWY_INLINE F32 GetWeights(U32 pairs, int word) {
    return hn::BitCast(kF32,
                       word == 0 ? ShiftLeft16(pairs) : hn::And(pairs, hn::Set(kU32, 0xFFFF0000)));
  }

  static HWY_INLINE F32 AddProduct(F32 activations, F32 weights, F32 sum) {
    return MultiplyAdd(activations, weights, sum);
  }
};

struct Bf16Dot {
  using Weights = U32;
  static constexpr int kCols = 2;

  static HWY_INLINE U32 GetWeights(U32 pairs, int /*word*/) { return pairs; }

#if HWY_ARCH_X86 && HWY_NATIVE_DOT_BF16
  static HWY_INLINE F32 AddProduct(F32 activations, U32 weights, F32 sum) {
    asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(activations.raw), "v"(weights.raw));
    return sum;
  }
#endif
};

template <typename Method, Dtype kElement>
constexpr bool kUsesPermutation =
    Method::kCols == 1 && kDecodesByPermutation<codec::Traits<kElement>::kBits>;

// The number of 32-bit words in one row's chunk.
template <typename Method>
constexpr int64_t kChunkWords = kChunkCols / Method::kCols;

// Adds a chunk's products to `sums`, which is [kRows][kPanels][kPanelRows]. `columns(panel, word,
// add)` calls `add(word, i, weights)` on the four vectors of kStep words, and `scales(panel, run,
// i)` returns a run's scales. kPrefetch loads one chunk at `prefetch`, spread evenly over the loop.
template <typename Method, int kRows, int kPanels, int kStep, bool kPrefetch = false,
          typename Columns, typename Scales>
HWY_INLINE void SumChunk(const Chunk& chunk, const float* activations, const Columns& columns,
                         const Scales& scales, float* HWY_RESTRICT sums,
                         const uint8_t* prefetch = nullptr) {
  ForEachRun(chunk, [&](int64_t run, int64_t first_col, int64_t end_col) HWY_ATTR {
    F32 partial[kRows * kPanels * 4];
    Unroll<kRows * kPanels * 4>([&](auto i) HWY_ATTR { partial[i.value] = hn::Zero(kF32); });
    const auto add_columns = [&](int64_t step) HWY_ATTR {
      Unroll<kPanels>([&](auto panel) HWY_ATTR {
        columns(panel, step, [&](int64_t word, auto i, typename Method::Weights weights) HWY_ATTR {
          Unroll<kRows>([&](auto row) HWY_ATTR {
            F32& sum = partial[(row.value * kPanels + panel.value) * 4 + i.value];
            sum = Method::AddProduct(hn::Set(kF32, activations[row * kChunkWords<Method> + word]),
                                     weights, sum);
          });
        });
      });
    };
    int64_t step = first_col >> (Method::kCols - 1);
    const int64_t end = end_col >> (Method::kCols - 1);
    if constexpr (kPrefetch) {
      for (; step + 4 <= end; step += 4) {
        for (int i = 0; i < 4 * Method::kCols * kPanelRows; i += kCacheLineBytes)
          hwy::Prefetch(prefetch + step * Method::kCols * kPanelRows + i);
        // Prefetches the activations of the next rows or the next chunk, which follow these.
        for (int i = 0; i < 4 * kRows; i += kCacheLineBytes / sizeof(float)) {
          hwy::Prefetch(activations + (kChunkWords<Method> + step) * kRows + i);
        }
        Unroll<4 / kStep>([&](auto i) HWY_ATTR { add_columns(step + i * kStep); });
      }
    }
#pragma GCC unroll 1
    for (; step < end; step += kStep) add_columns(step);
    Unroll<kPanels * 4>([&](auto vector) HWY_ATTR {
      const F32 scale = scales(vector / 4, run, vector % 4);
      Unroll<kRows>([&](auto row) HWY_ATTR {
        float* sum = sums + row * kPanels * kPanelRows + vector * kF32Lanes;
        hn::Store(
            hn::MulAdd(partial[row.value * kPanels * 4 + vector.value], scale, hn::Load(kF32, sum)),
            kF32, sum);
      });
    });
  });
}

// Calls `visit(word, i, weights)` on the pair of columns that starts at `word`.
template <typename Method, Dtype kElement, typename Visit>
HWY_INLINE void DecodeWords(const uint8_t* codes, int64_t word, const Visit& visit) {
  const uint8_t* pair = codes + GetCodeOffset<kElement>(word * Method::kCols);
  if constexpr (kUsesPermutation<Method, kElement>) {
    const F32 table = LoadCodeValues<kElement>();
    const U32 lanes = LoadBytes(kU32, pair);
    Unroll<8>([&](auto n) HWY_ATTR {
      constexpr std::integral_constant<int, n % 4> kVector;
      visit(word + n / 4, kVector, PermuteNibbles(table, hn::ShiftRight<4 * n>(lanes)));
    });
  } else {
    DecodePairs<kElement>(pair, [&](auto i, U32 pairs) HWY_ATTR {
      Unroll<2 / Method::kCols>([&](auto j)
                                    HWY_ATTR { visit(word + j, i, Method::GetWeights(pairs, j)); });
    });
  }
}

template <typename Method, Dtype kElement, Dtype kScale, int kRows, int kPanels>
HWY_FLATTEN HWY_NOINLINE void MultiplyInRegisters(const Panel& panel_ref, const float* packed,
                                                  float* HWY_RESTRICT sums) {
  const Panel first = panel_ref;
  ForEachChunk(first, [&](const Chunk& chunk) HWY_ATTR {
    const uint8_t* codes = first.codes + GetCodeOffset<kElement>(chunk.first_col);
    SumChunk<Method, kRows, kPanels, 2 / Method::kCols>(
        chunk, packed + chunk.first_col / Method::kCols * kRows,
        [&](int panel, int64_t word, const auto& add) HWY_ATTR {
          const uint8_t* panel_codes = codes + panel * first.code_stride;
          for (int i = 0; i < GetCodeOffset<kElement>(2); i += kCacheLineBytes)
            hwy::Prefetch(panel_codes + GetCodeOffset<kElement>(word * Method::kCols) +
                          kPrefetchBytes + i);
          DecodeWords<Method, kElement>(panel_codes, word, add);
        },
        [&](int panel, int64_t run, int i) HWY_ATTR {
          return LoadScales<kScale>(first.scales + panel * first.scale_stride,
                                    (chunk.block + run) * kPanelRows + i * kF32Lanes,
                                    first.scale_multiplier);
        },
        sums);
  });
}

// The decoded weights and scales of one chunk of one panel.
template <typename Method>
struct DecodedChunk {
  typename Method::Weights weights[kChunkWords<Method>][4];
  F32 scales[kChunkWords<Method>][4];  // Indexed by run.
  Chunk chunk;
  const uint8_t* next_codes;
};

// Multiplies the decoded weights by scales from the matrix's plane. The chunk is then a single run.
template <Dtype kScale>
void ScaleWeights(const Panel& panel, DecodedChunk<F32Fma>& decoded) {
  const Grid& grid = *panel.grid;
  const int64_t rows = std::min(kPanelRows, panel.row_count());
  const int64_t first = grid.scale_index(0, panel.first_row, 0) + decoded.chunk.block;
  const int64_t first_rows = grid.block.rows - panel.first_row % grid.block.rows;
  const int64_t stride = grid.scale_cols();
  ForEachRun(decoded.chunk, [&](int64_t run, int64_t begin, int64_t end) HWY_ATTR {
    const auto load_scale = [&](int64_t index) HWY_ATTR {
      const auto raw = codec::LoadAt<codec::Raw<kScale>>(panel.scales, index);
      return hn::Set(kF32, codec::DecodeScale<kScale>(raw, panel.scale_multiplier));
    };
    int64_t index = first + run;
    F32 scales[4] = {load_scale(index), load_scale(index), load_scale(index), load_scale(index)};
    for (int64_t row = first_rows; row < rows; row += grid.block.rows) {
      const F32 next = load_scale(index += stride);
      for (int i = 0; i < 4; ++i) {
        const auto in_next_block =
            hn::Ge(hn::Iota(kF32, i * kF32Lanes), hn::Set(kF32, static_cast<float>(row)));
        scales[i] = hn::IfThenElse(in_next_block, next, scales[i]);
      }
    }
    for (int64_t col = begin; col < end; ++col) {
      for (int i = 0; i < 4; ++i)
        decoded.weights[col][i] = hn::Mul(decoded.weights[col][i], scales[i]);
    }
  });
  std::fill_n(decoded.scales[0], 4, hn::Set(kF32, 1));
  decoded.chunk.block_remaining = kChunkCols;
}

template <typename Method, Dtype kElement, Dtype kScale>
HWY_FLATTEN HWY_NOINLINE void DecodeChunk(const Panel& panel_ref, const Chunk chunk,
                                          DecodedChunk<Method>& decoded) {
  const Panel panel = panel_ref;
  const uint8_t* codes = panel.codes + GetCodeOffset<kElement>(chunk.first_col);
  for (int64_t step = 0; step * Method::kCols < chunk.cols; step += 2 / Method::kCols) {
    DecodeWords<Method, kElement>(codes, step,
                                  [&](int64_t word, auto i, typename Method::Weights weights)
                                      HWY_ATTR { decoded.weights[word][i] = weights; });
  }
  decoded.chunk = chunk;
  decoded.next_codes = codes + GetCodeOffset<kElement>(kChunkCols);
  if constexpr (Method::kCols == 1) {
    if (!panel.has_lane_scales) return ScaleWeights<kScale>(panel, decoded);
  }
  ForEachRun(chunk, [&](int64_t run, int64_t /*begin*/, int64_t /*end*/) HWY_ATTR {
    for (int i = 0; i < 4; ++i) {
      decoded.scales[run][i] = LoadScales<kScale>(
          panel.scales, (chunk.block + run) * kPanelRows + i * kF32Lanes, panel.scale_multiplier);
    }
  });
}

// `Cached` is the method whose weight type the chunk was decoded to.
template <typename Method, typename Cached, int kRows = kTileRows>
HWY_FLATTEN HWY_NOINLINE void MultiplyDecoded(const DecodedChunk<Cached>& decoded,
                                              const float* activations, int64_t rows,
                                              float* HWY_RESTRICT sums) {
  constexpr int kStep = Cached::kCols / Method::kCols;
  const Chunk chunk = decoded.chunk;
  const uint8_t* prefetch = decoded.next_codes;
  // Avoids a remainder with too few accumulators to hide the latency of a multiply-add.
  constexpr int kMinRemainingRows = (kRows + 1) / 2;
  for (; rows == kRows || rows >= kRows + kMinRemainingRows; rows -= kRows) {
    SumChunk<Method, kRows, 1, kStep, /*kPrefetch=*/true>(
        chunk, activations,
        [&](int /*panel*/, int64_t word, const auto& add) HWY_ATTR {
          const auto* cached = decoded.weights[word >> (kStep - 1)];
          Unroll<kStep>([&](auto j) HWY_ATTR {
            // No register is free to hold a pair for its second column, so this forces a reload.
            if (j != 0) asm("" : "+r"(cached));
            Unroll<4>([&](auto i)
                          HWY_ATTR { add(word + j, i, Method::GetWeights(cached[i.value], j)); });
          });
        },
        [&](int /*panel*/, int64_t run, int i) HWY_ATTR { return decoded.scales[run][i]; }, sums,
        prefetch);
    activations += kRows * kChunkWords<Method>;
    sums += kRows * kPanelRows;
  }
  if constexpr (kRows > 1) {
    if (rows > 0) MultiplyDecoded<Method, Cached, kRows - 1>(decoded, activations, rows, sums);
  }
}

template <typename Method, typename Cached, Dtype kElement, Dtype kScale>
void MultiplyThroughCache(const Panel& panel, const float* packed, int64_t count, float* sums) {
  DecodedChunk<Cached> decoded;
  ForEachChunk(panel, [&](const Chunk& chunk) HWY_ATTR {
    DecodeChunk<Cached, kElement, kScale>(panel, chunk, decoded);
    MultiplyDecoded<Method>(decoded, packed + chunk.first_col / Method::kCols * count, count, sums);
  });
}

// Returns how many of `panel_count` panels to multiply at once. For few rows, several panels
// provide enough accumulators to hide latency, and more read streams.
template <typename Method, Dtype kElement>
int64_t ChoosePanelCount(const Panel& panel, int64_t panel_count, int64_t count) {
  constexpr int64_t kMaxProduct = kUsesPermutation<Method, kElement> ? 4 : 2;
  if (!panel.has_column_pairs()) return 1;
  return std::bit_floor<uint64_t>(std::clamp<int64_t>(kMaxProduct / count, 1, panel_count));
}

// Multiplies panels that have column pairs. `sums` is [row][panel][kPanelRows].
template <typename Method, Dtype kElement, Dtype kScale, int kRows = 2 * kTileRows / 3>
void MultiplyPaired(const Panel& panel, int64_t panel_count, const float* packed, int64_t count,
                    float* sums) {
  if constexpr (kUsesPermutation<Method, kElement>) {
    if (count <= kMaxNibbleRows || panel.row_count() <= kPanelRows / 2) {
      return MultiplyNibbles<kElement, kScale>(panel, panel_count, packed, count, sums);
    }
  } else if constexpr (kRows > 1) {
    return count == kRows
               ? MultiplyInRegisters<Method, kElement, kScale, kRows, 1>(panel, packed, sums)
               : MultiplyPaired<Method, kElement, kScale, kRows - 1>(panel, panel_count, packed,
                                                                     count, sums);
  } else if (count == 1) {
    return panel_count == 2
               ? MultiplyInRegisters<Method, kElement, kScale, 1, 2>(panel, packed, sums)
               : MultiplyInRegisters<Method, kElement, kScale, 1, 1>(panel, packed, sums);
  }
  // bf16 pairs need half the cache, and CPUs with dot products have spare ports to widen them.
  using Cached = std::conditional_t<kHasBf16Dot, Bf16Dot, F32Fma>;
  MultiplyThroughCache<Method, Cached, kElement, kScale>(panel, packed, count, sums);
}

template <typename Method, Dtype kElement, Dtype kScale>
void MultiplyPanels(const Panel& first, int64_t panel_count, const uint8_t* activations,
                    const LinearRow* rows, int64_t count) {
  const auto* packed = reinterpret_cast<const float*>(activations);
  HWY_ALIGN float sums[kMaxBatchRows * kPanelRows];
  Panel panel = first;
  while (panel_count > 0) {
    const int64_t step_panels = ChoosePanelCount<Method, kElement>(panel, panel_count, count);
    std::fill_n(sums, count * step_panels * kPanelRows, 0.0F);
    if (panel.has_column_pairs()) {
      MultiplyPaired<Method, kElement, kScale>(panel, step_panels, packed, count, sums);
    } else {
      MultiplyThroughCache<Method, Method, kElement, kScale>(panel, packed, count, sums);
    }
    const int64_t out_count = std::min(step_panels * kPanelRows, panel.row_count());
    for (int64_t row = 0; row < count; ++row) {
      StoreSums(rows[row], panel.first_row, out_count, sums + row * step_panels * kPanelRows);
    }
    panel.codes += step_panels * panel.code_stride;
    panel.scales += step_panels * panel.scale_stride;
    panel.first_row += step_panels * kPanelRows;
    panel_count -= step_panels;
  }
}

void SumSegments(const LinearRow& row, float* sums, int64_t segment_count, int64_t count) {
  for (int64_t segment = 1; segment < segment_count; ++segment) {
    for (int64_t i = 0; i < count; ++i) sums[i] += sums[segment * count + i];
  }
  StoreSums(row, 0, count, sums);
}

}  // namespace

LinearKernels SelectLinear(const Format& format) {
  return codec::VisitFormat(format, []<Dtype kElement, Dtype kScale>(codec::DtypeTag<kElement>,
                                                                     codec::DtypeTag<kScale>) {
    LinearKernels kernels{kPanelRows,
                          RepackPanel<codec::Traits<kElement>::kBits>,
                          SumSegments,
                          {sizeof(float), PackF32, MultiplyPanels<F32Fma, kElement, kScale>}};
    if constexpr (kHasBf16Dot) {
      kernels.bf16_dot = {sizeof(uint16_t), PackBf16, MultiplyPanels<Bf16Dot, kElement, kScale>};
      kernels.can_use_bf16_dot = CanUseBf16Dot;
    }
    return kernels;
  });
}

}  // namespace narrowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

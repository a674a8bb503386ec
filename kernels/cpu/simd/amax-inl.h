// Computes each block's amax (largest magnitude), by comparing integers of the input's width.
#if defined(NC_AMAX_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NC_AMAX_INL_H
#undef NC_AMAX_INL_H
#else
#define NC_AMAX_INL_H
#endif

#include <algorithm>

#include "kernels/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace narrowcast::cpu::HWY_NAMESPACE {

template <typename T>
HWY_INLINE T LoadMagnitude(const uint8_t* row, int64_t col) {
  return codec::LoadAt<T>(row, col) & hwy::LimitsMax<T>();
}

// Vectors with at most as many lanes as the narrowest fixed block has columns.
template <typename T>
using BlockTag = hn::CappedTag<T, 16>;

// Returns the lanewise maximum over `cols` columns. `cols` must be at least the lane count.
template <typename D>
HWY_INLINE hn::Vec<D> ReduceToVector(D d, const uint8_t* row, int64_t first, int64_t cols) {
  constexpr int64_t kLanes = hn::MaxLanes(D());
  auto max0 = LoadMagnitudes(d, row, first + cols - kLanes);
  auto max1 = max0;
  int64_t col = 0;
  for (; col + 2 * kLanes < cols; col += 2 * kLanes) {
    max0 = hn::Max(max0, LoadMagnitudes(d, row, first + col));
    max1 = hn::Max(max1, LoadMagnitudes(d, row, first + col + kLanes));
  }
  if (col + kLanes < cols) max0 = hn::Max(max0, LoadMagnitudes(d, row, first + col));
  return cols > 2 * kLanes ? hn::Max(max0, max1) : max0;
}

template <typename D>
HWY_INLINE auto ReduceTo128Bits(D /*d*/, hn::Vec<D> vector) {
  if constexpr (hn::MaxLanes(D()) * sizeof(hn::TFromD<D>) == 16) {
    return vector;
  } else {
    const hn::Half<D> half;
    return ReduceTo128Bits(half, hn::Max(hn::LowerHalf(half, vector), hn::UpperHalf(half, vector)));
  }
}

// Returns a vector in which lane i of each 128-bit block is the maximum of that block of `load(i)`.
// It is a transposition that takes the maximum at each stage.
template <typename D, typename Load>
HWY_INLINE hn::Vec<D> ReduceTransposed(D d, const Load& load) {
  constexpr int64_t kCount = 16 / sizeof(hn::TFromD<D>);
  hn::Vec<D> partial[kCount];
#pragma GCC unroll 8
  for (int64_t i = 0; i < kCount; ++i) partial[i] = load(i);
#pragma GCC unroll 8
  for (int64_t half = kCount / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < half; ++i) {
      partial[i] = hn::Max(hn::InterleaveLower(d, partial[i], partial[i + half]),
                           hn::InterleaveUpper(d, partial[i], partial[i + half]));
    }
  }
  return partial[0];
}

// Reduces groups of 16 / sizeof(T) blocks. Returns the number of blocks that it reduced.
template <typename T>
HWY_INLINE int64_t ReduceFullBlocks(const uint8_t* row, int64_t cols, int64_t block_cols, T* amax) {
  constexpr int64_t kGroupSize = 16 / sizeof(T);
  const BlockTag<T> d;
  int64_t block = 0;
  const hn::Full128<T> d128;
  if constexpr (hn::MaxLanes(hn::ScalableTag<T>()) == 32) {
    // A full vector holds two blocks of 16 columns.
    const hn::ScalableTag<T> full;
    for (; block_cols == 16 && (block + 2 * kGroupSize) * 16 <= cols; block += 2 * kGroupSize) {
      const auto maxima = ReduceTransposed(full, [&](int64_t i) HWY_ATTR {
        return LoadMagnitudes(full, row, (block + 2 * i) * 16);
      });
      hn::StoreInterleaved2(ReduceTo128Bits(d, hn::LowerHalf(d, maxima)),
                            ReduceTo128Bits(d, hn::UpperHalf(d, maxima)), d128, amax + block);
    }
  }
  for (; (block + kGroupSize) * block_cols <= cols; block += kGroupSize) {
    const auto maxima = ReduceTransposed(d, [&](int64_t i) HWY_ATTR {
      return ReduceToVector(d, row, (block + i) * block_cols, block_cols);
    });
    hn::StoreU(ReduceTo128Bits(d, maxima), d128, amax + block);
  }
  return block;
}

// Returns the maximum of a long range. Four read streams are faster than one on uncached memory.
template <typename T>
T ReduceLongBlock(const uint8_t* row, int64_t cols) {
  const hn::ScalableTag<T> d;
  constexpr int64_t kLanes = hn::MaxLanes(d);
  const int64_t stream_cols = cols / (4 * kLanes) * kLanes;
  auto maxima = ReduceToVector(d, row, cols - 4 * kLanes, 4 * kLanes);
  for (int64_t col = 0; col < stream_cols; col += kLanes) {
    const auto load = [&](int stream)
                          HWY_ATTR { return LoadMagnitudes(d, row, stream * stream_cols + col); };
    maxima = hn::Max(maxima, hn::Max(hn::Max(load(0), load(1)), hn::Max(load(2), load(3))));
  }
  return hn::ReduceMax(d, maxima);
}

template <typename T>
void ReduceRow(const uint8_t* row, int64_t cols, int64_t block_cols, T* amax) {
  constexpr int64_t kLanes = hn::MaxLanes(BlockTag<T>());
  int64_t block = 0;
  if (block_cols == 16) {
    block = ReduceFullBlocks(row, cols, 16, amax);
  } else if (block_cols == 32) {
    block = ReduceFullBlocks(row, cols, 32, amax);
  } else if (block_cols >= kLanes) {
    block = ReduceFullBlocks(row, cols, block_cols, amax);
  } else if (block_cols == 1) {
    for (; block < cols; ++block) amax[block] = LoadMagnitude<T>(row, block);
  }
  for (int64_t first = block * block_cols; first < cols; first += block_cols) {
    const int64_t width = std::min(block_cols, cols - first);
    T max_bits = 0;
    if (width > 4 * kTileCols) {
      max_bits = ReduceLongBlock<T>(row + first * sizeof(T), width);
    } else if (width >= kLanes) {
      max_bits = hn::ReduceMax(BlockTag<T>(), ReduceToVector(BlockTag<T>(), row, first, width));
    } else {
      HWY_UNROLL(1)
      for (int64_t i = 0; i < width; ++i)
        max_bits = std::max(max_bits, LoadMagnitude<T>(row, first + i));
    }
    amax[block++] = max_bits;
  }
}

// Writes the largest magnitude of each of `cols` columns to `max_bits`.
template <typename T>
void ReduceColumns(const Tile& tile, const uint8_t* input, int64_t cols, T* HWY_RESTRICT max_bits) {
  const hn::ScalableTag<T> d;
  constexpr int64_t kLanes = hn::MaxLanes(d);
  constexpr int64_t kRows = 4;
  std::fill_n(max_bits, cols, 0);
  for (int64_t first = 0; first < tile.rows; first += kRows) {
    const uint8_t* rows[kRows];
    for (int64_t i = 0; i < kRows; ++i) {
      rows[i] = input + std::min(first + i, tile.rows - 1) * tile.stride * sizeof(T);
    }
    const auto reduce_step = [&](int64_t col) HWY_ATTR {
      auto column_max = hn::LoadU(d, max_bits + col);
      for (const uint8_t* row : rows) column_max = hn::Max(column_max, LoadMagnitudes(d, row, col));
      hn::StoreU(column_max, d, max_bits + col);
    };
    if (cols >= kLanes) {
      for (int64_t col = 0; col < cols - kLanes; col += kLanes) reduce_step(col);
      reduce_step(cols - kLanes);
    } else {
      for (const uint8_t* row : rows) {
        for (int64_t col = 0; col < cols; ++col) {
          max_bits[col] = std::max(max_bits[col], LoadMagnitude<T>(row, col));
        }
      }
    }
  }
}

template <Dtype kInput>
float ComputeBlockAmax(const Tile& tile, const uint8_t* input, float* HWY_RESTRICT amax) {
  using T = std::make_signed_t<codec::Raw<kInput>>;
  HWY_ALIGN T blocks[kTileCols];
  if (tile.rows == 1 || tile.scale_row_stride != 0) {
    for (int64_t row = 0; row < tile.rows; ++row) {
      ReduceRow(input + row * tile.stride * sizeof(T), tile.cols, tile.block_cols,
                blocks + row * tile.scale_row_stride);
    }
  } else {
    // Only a single-block tile is wider than the buffer.
    T previous_max = 0;
    for (int64_t first = 0; first < tile.cols; first += kTileCols) {
      HWY_ALIGN T columns[kTileCols];
      const int64_t cols = std::min(kTileCols, tile.cols - first);
      ReduceColumns(tile, input + first * sizeof(T), cols, columns);
      ReduceRow(reinterpret_cast<const uint8_t*>(columns), cols, tile.block_cols, blocks);
      previous_max = blocks[0] = std::max(previous_max, blocks[0]);
    }
  }
  T max_bits = 0;
  for (int64_t i = 0, count = tile.scale_count; i < count; ++i) {
    amax[i] = codec::Decode<kInput>(blocks[i]);
    max_bits = codec::Max(max_bits, blocks[i]);
  }
  return codec::Decode<kInput>(max_bits);
}

}  // namespace narrowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

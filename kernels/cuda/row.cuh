// Accessors for a row's activations, bias and output, whose dtypes may differ between rows.
#pragma once

#include "linear_params.h"
#include "narrowcast/codec/element.h"
#include "ptx.cuh"
#include "thread.cuh"

namespace narrowcast::cuda {

NC_DEVICE int GetDenseBytes(Dtype dtype) { return dtype == Dtype::kF32 ? 4 : 2; }

NC_DEVICE Row GetRow(const LinearParams& params, int64_t index) {
  if (params.rows != nullptr) return params.rows[index];
  Row row = params.first_row;
  row.activations += index * params.weights.grid.cols * GetDenseBytes(row.input_dtype);
  row.output += index * params.weights.grid.rows * GetDenseBytes(row.output_dtype);
  return row;
}

NC_DEVICE float LoadDense(Dtype dtype, const uint8_t* array, int64_t index) {
  if (dtype == Dtype::kF32) return codec::FromBits(LoadRaw<Dtype::kF32>(array, index));
  const uint32_t raw = LoadRaw<Dtype::kF16>(array, index);
  return dtype == Dtype::kF16 ? codec::Decode<Dtype::kF16>(raw) : codec::Decode<Dtype::kBf16>(raw);
}

// Returns `sum * factor` plus the row's bias at `index`, rounded once.
NC_DEVICE float AddBias(const Row& row, int64_t index, float sum, float factor) {
  return __fmaf_rn(sum, factor,
                   row.bias == nullptr ? 0 : LoadDense(row.bias_dtype, row.bias, index));
}

NC_DEVICE uint32_t RoundPair(Dtype dtype, float low, float high) {
  return dtype == Dtype::kF16 ? ptx::RoundToF16Pair(low, high) : ptx::RoundToBf16Pair(low, high);
}

NC_DEVICE void StoreDense(Dtype dtype, uint8_t* array, int64_t index, float value) {
  if (dtype == Dtype::kF32) {
    StoreRaw<Dtype::kF32>(array, index, codec::Encode<Dtype::kF32>(value).raw);
  } else {
    StoreRaw<Dtype::kF16>(array, index, RoundPair(dtype, value, 0));
  }
}

NC_DEVICE void StoreOutput(const Row& row, int64_t index, float sum, float factor) {
  StoreDense(row.output_dtype, row.output, index, AddBias(row, index, sum, factor));
}

// Writes those of outputs `index` to `index` + 3 that are below `output_count`. `index` is a
// multiple of 4.
NC_DEVICE void StoreFourOutputs(const Row& row, int64_t index, int64_t output_count,
                                const float (&sums)[4], float factor) {
  if (index >= output_count) return;
  if (output_count % 4 != 0) {
    // The row may be misaligned for a vector store.
#pragma unroll 1
    for (int i = 0; i < codec::Min<int64_t>(4, output_count - index); ++i) {
      const float sum = i < 2 ? (i == 0 ? sums[0] : sums[1]) : (i == 2 ? sums[2] : sums[3]);
      StoreOutput(row, index + i, sum, factor);
    }
    return;
  }
  float values[4];
  if (row.bias == nullptr) {
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = __fmaf_rn(sums[i], factor, 0);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = AddBias(row, index + i, sums[i], factor);
  }
  if (row.output_dtype == Dtype::kF32) {
    Packed<32, 4> packed;
#pragma unroll
    for (int i = 0; i < 4; ++i) packed.words[i] = codec::Encode<Dtype::kF32>(values[i]).raw;
    packed.Store(row.output + 4 * index);
  } else {
    Packed<32, 2>{{RoundPair(row.output_dtype, values[0], values[1]),
                   RoundPair(row.output_dtype, values[2], values[3])}}
        .Store(row.output + 2 * index);
  }
}

// Each term is stored scaled by this factor relative to the previous term, so that the low bits of
// the smallest f32 are representable in bf16.
inline constexpr float kTermScale = 256;

}  // namespace narrowcast::cuda

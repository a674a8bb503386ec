// The innermost step of the sweep, which quantizes a few columns of a group of rows.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/solver/matrix_kernels.h"
#include "narrowcast/format.h"

namespace narrowcast::solver {

inline constexpr int64_t kMaxLeafCols = 32;

// A leaf of a 4-bit format is one block.
constexpr int64_t GetLeafCols(Dtype element, Dtype scale) {
  return element == Dtype::kE2m1 && scale == Dtype::kE8m0 ? 32 : 16;
}

// The operands of one leaf, indexed by [column][row]. Its columns are quantized from last to first.
struct alignas(64) Leaf {
  template <typename T>
  using Columns = T[kMaxLeafCols][kRowGroupSize];

  Columns<float> weights;
  // On input, the sum that earlier leaves add to each weight. On output, the weight minus its
  // value.
  Columns<float> residuals;
  Columns<uint32_t> codes;
  Columns<uint32_t> scales;  // A 4-bit format uses only scales[0].
  float global_scales[kRowGroupSize];
  // couplings[j][i], for i > j, is the fraction of the residual of column i that column j receives.
  float couplings[kMaxLeafCols][kMaxLeafCols];
  float pivots[kMaxLeafCols];  // The weight of each column's squared rounding error.
};

struct LeafKernels {
  void (*search_scales)(Leaf& leaf);  // Writes `scales`. Null for an FP8 format.
  void (*encode)(Leaf& leaf);         // Writes `codes` and `residuals`.
};

// The kernels of one CPU level.
struct LevelKernels {
  LeafKernels (*select_leaf)(const Format& format);
  const MatrixKernels* matrix;
};

// Returns one entry for each level of ListCpuLevels(), in that order.
std::vector<LevelKernels> ListLevelKernels();

}  // namespace narrowcast::solver

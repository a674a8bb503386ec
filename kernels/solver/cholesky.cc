#include "kernels/solver/cholesky.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "narrowcast/status_macros.h"

namespace narrowcast::solver {
namespace {

// Computes matrix = matrix * lower^-T. Halving puts most of the arithmetic into matrix products,
// which are several times faster than Eigen's triangular solve.
void SolveByHalving(const MatrixKernels& kernels, const Matrix& lower, const Matrix& matrix) {
  if (lower.cols <= 8) return kernels.solve_transposed(lower, matrix);
  const int64_t head = RoundUp(lower.cols / 2, 8);
  const int64_t tail = lower.cols - head;
  const Matrix left = matrix.Slice(0, 0, matrix.rows, head);
  const Matrix right = matrix.Slice(0, head, matrix.rows, tail);
  SolveByHalving(kernels, lower.Slice(0, 0, head, head), left);
  kernels.subtract_transposed_product(left, lower.Slice(head, 0, tail, head), right);
  SolveByHalving(kernels, lower.Slice(head, head, tail, tail), right);
}

}  // namespace

absl::StatusOr<bool> FactorCholesky(const Context& context, const Matrix& matrix) {
  constexpr int64_t kTileSize = 6 * kRowGroupSize;
  constexpr int64_t kWorkPerTile = kTileSize * kTileSize * kTileSize / 16;
  const MatrixKernels& kernels = *context.kernels.matrix;
  const int64_t tile_count = CeilDiv(matrix.cols, kTileSize);
  const auto get_size = [&](int64_t tile) {
    return std::min(matrix.cols - tile * kTileSize, int64_t{kTileSize});
  };
  const auto get_tile = [&](int64_t row, int64_t col) {
    return matrix.Slice(row * kTileSize, col * kTileSize, get_size(row), get_size(col));
  };

  for (int64_t panel = 0; panel < tile_count; ++panel) {
    const Matrix diagonal_tile = get_tile(panel, panel);
    if (!kernels.factor(diagonal_tile)) return false;
    const int64_t remaining = tile_count - panel - 1;
    NC_RETURN_IF_ERROR(context.RunTasks(remaining, remaining * kWorkPerTile, [&](int64_t index) {
      SolveByHalving(kernels, diagonal_tile, get_tile(panel + 1 + index, panel));
      return absl::OkStatus();
    }));

    std::vector<std::pair<int64_t, int64_t>> updates;
    for (int64_t col = panel + 1; col < tile_count; ++col) {
      for (int64_t row = col; row < tile_count; ++row) updates.emplace_back(row, col);
    }
    const int64_t update_count = std::ssize(updates);
    NC_RETURN_IF_ERROR(
        context.RunTasks(update_count, update_count * kWorkPerTile, [&](int64_t index) {
          const auto [row, col] = updates[index];
          kernels.subtract_transposed_product(get_tile(row, panel), get_tile(col, panel),
                                              get_tile(row, col));
          return absl::OkStatus();
        }));
  }
  return true;
}

}  // namespace narrowcast::solver

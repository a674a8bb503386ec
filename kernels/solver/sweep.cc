#include "kernels/solver/sweep.h"

#include <algorithm>
#include <memory>
#include <span>
#include <vector>

#include "narrowcast/codec/dispatch.h"
#include "narrowcast/codec/element.h"
#include "narrowcast/platform/memory_mapping.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::solver {
namespace {

// Each tile reads the whole factor, so tall tiles need less memory bandwidth.
constexpr int64_t kMaxGroupsPerTile = 8;
// The dimensions of one product, which bound Eigen's buffers and the latency of cancellation.
constexpr int64_t kProductDepth = 256;
constexpr int64_t kProductCols = 1024;

// Divides the rows of all matrices into tiles of whole row groups, equally among the threads.
struct RowTiling {
  RowTiling(const Grid& grid, int thread_count)
      : row_count(grid.matrix_count * grid.rows),
        group_count(CeilDiv(row_count, kRowGroupSize)),
        tile_count(std::min(RoundUp(CeilDiv(group_count, kMaxGroupsPerTile), thread_count),
                            group_count)) {}

  int64_t GetFirstRow(int64_t tile) const {
    return (tile * (group_count / tile_count) + std::min(tile, group_count % tile_count)) *
           kRowGroupSize;
  }

  int64_t row_count;
  int64_t group_count;
  int64_t tile_count;
};

// Quantizes one tile. Rows past the end of the tensor repeat its last row and are not written.
class TileSweep {
 public:
  TileSweep(const Context& context, const QuantizePlan& plan, const HessianFactors& hessian,
            const uint8_t* input, const MutablePlanes& output)
      : context_(context), plan_(plan), hessian_(hessian), input_(input), output_(output) {}

  absl::Status Run(int64_t first_row, int64_t row_count) {
    const int64_t last_row = grid_.matrix_count * grid_.rows - 1;
    valid_row_count_ = std::min(row_count, last_row + 1 - first_row);
    for (int64_t i = 0; i < row_count; ++i) {
      const int64_t row = std::min(first_row + i, last_row);
      const int64_t matrix = row / grid_.rows;
      rows_.push_back(
          {row * grid_.cols, grid_.scale_index(matrix, row % grid_.rows, 0),
           format_.has_global_scale() ? codec::LoadAt<float>(output_.global_scales, matrix) : 1});
    }
    MemoryMapping memory;
    if (hessian_.lower) {
      NC_ASSIGN_OR_RETURN(memory, MapAnonymous(row_count * grid_.cols * int64_t{sizeof(float)}));
      residuals_ = {reinterpret_cast<float*>(memory.get()), row_count, grid_.cols, row_count};
    }
    QuantizeRange(0, grid_.cols);
    return absl::OkStatus();
  }

 private:
  struct RowOffsets {
    int64_t element;
    int64_t scale;
    float global_scale;
  };

  // Quantizes the positions from `begin` to `end`, which have received the residuals of all later
  // positions. Halving the range puts most of the arithmetic into large matrix products.
  void QuantizeRange(int64_t begin, int64_t end) {
    if (context_.is_cancelled()) return;
    if (end - begin <= leaf_cols_) return QuantizeLeaf(begin, end - begin);
    const int64_t middle = begin + CeilDiv(end - begin, leaf_cols_) / 2 * leaf_cols_;
    QuantizeRange(middle, end);
    if (hessian_.lower) PropagateResiduals(begin, middle, end);
    QuantizeRange(begin, middle);
  }

  void PropagateResiduals(int64_t begin, int64_t middle, int64_t end) {
    for (int64_t target = begin; target < middle; target += kProductCols) {
      const int64_t cols = std::min(kProductCols, middle - target);
      for (int64_t source = middle; source < end; source += kProductDepth) {
        if (context_.is_cancelled()) return;
        const int64_t depth = std::min(kProductDepth, end - source);
        context_.kernels.matrix->add_product(residuals_.Slice(0, source, residuals_.rows, depth),
                                             hessian_.GetLower().Slice(source, target, depth, cols),
                                             residuals_.Slice(0, target, residuals_.rows, cols));
      }
    }
  }

  void QuantizeLeaf(int64_t begin, int64_t count) {
    Leaf& leaf = *leaf_;
    const std::span columns = std::span(hessian_.order).subspan(begin, count);
    std::copy_n(&hessian_.pivots[begin], count, leaf.pivots);
    for (int64_t col = 0; hessian_.lower && col < count; ++col) {
      std::copy_n(&hessian_.GetLower()[begin, begin + col], count, leaf.couplings[col]);
    }
    const bool searches_scales = kernels_.search_scales != nullptr && !plan_.has_input_scales;
    for (int64_t first_row = 0; first_row < std::ssize(rows_); first_row += kRowGroupSize) {
      const std::span rows = std::span(rows_).subspan(first_row, kRowGroupSize);
      LoadWeights(rows, columns);
      for (int64_t col = 0; col < count; ++col) {
        if (hessian_.lower) {
          std::copy_n(&residuals_[first_row, begin + col], kRowGroupSize, leaf.residuals[col]);
        } else {
          std::ranges::fill(leaf.residuals[col], 0);
        }
      }
      searches_scales ? kernels_.search_scales(leaf) : LoadScales(rows, columns);
      kernels_.encode(leaf);
      for (int64_t col = 0; hessian_.lower && col < count; ++col) {
        std::copy_n(leaf.residuals[col], kRowGroupSize, &residuals_[first_row, begin + col]);
      }
      const auto valid_rows = rows.first(std::min(kRowGroupSize, valid_row_count_ - first_row));
      StoreCodes(valid_rows, columns);
      if (searches_scales) StoreScales(valid_rows, columns.front());
    }
  }

  void LoadWeights(std::span<const RowOffsets> rows, std::span<const int64_t> columns) {
    codec::VisitDense(plan_.input, [&, &leaf = *leaf_](auto dtype) {
      for (size_t row = 0; row < rows.size(); ++row) {
        const uint8_t* elements = input_ + rows[row].element * codec::Traits<dtype>::kBytes;
        for (size_t col = 0; col < columns.size(); ++col) {
          leaf.weights[col][row] =
              codec::Decode<dtype>(codec::LoadAt<codec::Raw<dtype>>(elements, columns[col]));
        }
        leaf.global_scales[row] = rows[row].global_scale;
      }
    });
  }

  void LoadScales(std::span<const RowOffsets> rows, std::span<const int64_t> columns) {
    codec::VisitScale(format_, [&, &leaf = *leaf_](auto dtype) {
      for (size_t col = 0; col < (is_4_bit_ ? 1 : columns.size()); ++col) {
        const int64_t block = columns[col] / grid_.block.cols;
        for (size_t row = 0; row < rows.size(); ++row) {
          leaf.scales[col][row] =
              codec::LoadAt<codec::Raw<dtype>>(output_.scales, rows[row].scale + block);
        }
      }
    });
  }

  void StoreScales(std::span<const RowOffsets> rows, int64_t column) const {
    uint8_t* scales = output_.scales + column / grid_.block.cols;
    for (size_t row = 0; row < rows.size(); ++row) scales[rows[row].scale] = leaf_->scales[0][row];
  }

  void StoreCodes(std::span<const RowOffsets> rows, std::span<const int64_t> columns) const {
    const auto& codes = leaf_->codes;
    if (!is_4_bit_) {
      for (size_t row = 0; row < rows.size(); ++row) {
        uint8_t* bytes = output_.codes + rows[row].element;
        for (size_t col = 0; col < columns.size(); ++col) bytes[columns[col]] = codes[col][row];
      }
      return;
    }
    // The columns are a permutation of one block.
    const int64_t block_begin = columns.front() / leaf_cols_ * leaf_cols_;
    const uint32_t* sorted_codes[kMaxLeafCols] = {};
    for (size_t col = 0; col < columns.size(); ++col) {
      sorted_codes[columns[col] - block_begin] = codes[col];
    }
    for (size_t row = 0; row < rows.size(); ++row) {
      uint8_t* bytes = output_.codes + (rows[row].element + block_begin) / 2;
      for (size_t col = 0; col < columns.size(); col += 2) {
        bytes[col / 2] = sorted_codes[col][row] | sorted_codes[col + 1][row] << 4;
      }
    }
  }

  const Context& context_;
  const QuantizePlan& plan_;
  const HessianFactors& hessian_;
  const uint8_t* input_;
  MutablePlanes output_;
  const Format& format_ = plan_.layout.format();
  const Grid& grid_ = plan_.layout.grid();
  bool is_4_bit_ = format_.codes_per_byte() == 2;
  int64_t leaf_cols_ = GetLeafCols(format_.element, format_.scale);
  LeafKernels kernels_ = context_.kernels.select_leaf(format_);
  // It starts as zeros. Only the first leaf can be partial, so its other columns are still zero.
  std::unique_ptr<Leaf> leaf_ = std::make_unique<Leaf>();
  std::vector<RowOffsets> rows_;
  int64_t valid_row_count_ = 0;
  // A quantized position holds its residuals, and any other the sum that it has received.
  Matrix residuals_{};
};

}  // namespace

int64_t GetSweepBytes(const Grid& grid, int thread_count) {
  if (grid.element_count() == 0) return 0;
  const RowTiling tiling(grid, thread_count);
  const int64_t residual_bytes = tiling.GetFirstRow(1) * grid.cols * int64_t{sizeof(float)};
  return std::min<int64_t>(thread_count, tiling.tile_count) *
         (residual_bytes + kEigenBytesPerThread);
}

absl::Status RunSweep(const Context& context, const QuantizePlan& plan,
                      const HessianFactors& hessian, const uint8_t* input,
                      const MutablePlanes& output) {
  const Grid& grid = plan.layout.grid();
  const RowTiling tiling(grid, context.pool.thread_count());
  const int64_t work_per_element = 32 + (hessian.lower ? grid.cols / 16 : 0);
  return context.RunTasks(tiling.tile_count, grid.element_count() * work_per_element,
                          [&](int64_t tile) {
                            const int64_t first_row = tiling.GetFirstRow(tile);
                            return TileSweep(context, plan, hessian, input, output)
                                .Run(first_row, tiling.GetFirstRow(tile + 1) - first_row);
                          });
}

}  // namespace narrowcast::solver

#pragma once

#include <algorithm>
#include <memory>

#include "kernels/cpu/operations.h"
#include "narrowcast/platform/memory_mapping.h"

namespace narrowcast::cpu {

// Weights repacked for the linear kernels. Each matrix is split into panels, with one row per byte
// of a vector. A panel is transposed so that one column pair of all its rows is contiguous. Lanes
// then map to outputs, and each sum follows its row in a fixed order, independent of the batch.
//
// A sum is accumulated in runs, each within one block and one chunk: the run's products of
// activations and codes are summed, scaled and added to the total. A panel therefore stores one
// scale per row and block. If that needs too much memory, as with 128x1 blocks, the scale plane is
// stored unchanged and applied to the decoded weights.
//
// A matrix with few, long rows has too few panels to occupy the threads. Its columns are split into
// segments, whose sums are computed separately and added in order. The split depends on the layout
// and the weights alone.
class PanelBank final : public Bank {
 public:
  static int64_t ComputeBytes(const KernelTable& table, const Layout& layout);
  static absl::StatusOr<std::unique_ptr<Bank>> Load(CpuContext context, const Layout& layout,
                                                    const Planes& planes);

  const Grid& grid() const { return layout().grid(); }
  const LinearKernels& kernels() const { return kernels_; }
  int64_t panel_count() const { return CeilDiv(grid().rows, kernels_.panel_rows); }
  int64_t segment_count() const { return CeilDiv(grid().cols, segment_cols_); }
  int64_t GetFirstColumn(int64_t segment) const { return segment * segment_cols_; }
  int64_t GetColumnCount(int64_t segment) const {
    return std::min(segment_cols_, grid().cols - GetFirstColumn(segment));
  }
  Panel GetPanel(int64_t matrix, int64_t index, int64_t segment = 0) const;

  // A power of two that multiplies activations and divides scales. Without it, the product of a
  // tiny activation and a small code could underflow before a large scale is applied.
  float activation_prescale() const { return prescale_; }

 private:
  PanelBank(const KernelTable& table, const Layout& layout);

  const Format& format() const { return layout().format(); }
  int64_t panel_code_bytes() const {
    return RoundUp(grid().cols, 2) / format().codes_per_byte() * kernels_.panel_rows;
  }
  int64_t panel_scale_bytes() const {
    return grid().scale_cols() * GetDtypeInfo(format().scale).bytes * kernels_.panel_rows;
  }
  int64_t total_panel_count() const { return grid().matrix_count * panel_count(); }
  int64_t code_bytes() const { return total_panel_count() * panel_code_bytes(); }
  int64_t scale_bytes() const {
    return has_lane_scales_ ? total_panel_count() * panel_scale_bytes() : layout().scale_bytes();
  }
  int64_t bytes() const { return code_bytes() + scale_bytes() + layout().global_scale_bytes(); }

  void ChoosePrescale(const KernelTable& table, const Planes& planes);
  void ChooseSegments();
  void RepackScales(const uint8_t* plane, int64_t matrix, int64_t index);

  LinearKernels kernels_;
  bool has_lane_scales_ = true;
  float prescale_ = 1;
  int64_t segment_cols_ = grid().cols;
  MemoryMapping memory_;
  MutablePlanes planes_;
};

}  // namespace narrowcast::cpu

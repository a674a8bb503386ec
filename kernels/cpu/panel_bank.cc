#include "kernels/cpu/panel_bank.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "narrowcast/codec/dispatch.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::cpu {
namespace {

// Activations are below 2^96 and a run has at most 2^7 of them, so a run's sum is finite if the
// prescale times the largest code does not exceed this value.
constexpr float kMaxPrescaledCode = 0x1p24F;

// Calls `visit(values, max_scale)` on all decoded scales, in batches.
void ForEachScale(const KernelTable& table, const Layout& layout, const Planes& planes,
                  const auto& visit) {
  const DequantizeKernels kernels = table.select_dequantize(layout.format(), Dtype::kF32);
  const int64_t scales_per_matrix = layout.grid().scale_count() / layout.grid().matrix_count;
  ColumnFactors::Buffer buffer;
  for (int64_t first = 0; first < layout.grid().scale_count();) {
    const int64_t count = std::min(kTileCols, scales_per_matrix - first % scales_per_matrix);
    const float max_scale = kernels.decode_scales(
        planes.scales + first * GetDtypeInfo(layout.format().scale).bytes, count,
        GetGlobalScale(layout, planes, first / scales_per_matrix), buffer.data());
    visit(absl::MakeConstSpan(buffer.data(), count), max_scale);
    first += count;
  }
}

}  // namespace

PanelBank::PanelBank(const KernelTable& table, const Layout& layout)
    : Bank(layout), kernels_(table.select_linear(layout.format())) {
  const bool scales_are_small = scale_bytes() <= code_bytes() / 16 || layout.grid().block.rows == 1;
  has_lane_scales_ = scales_are_small || bytes() <= layout.bytes() + layout.bytes() * 14 / 100;
}

int64_t PanelBank::ComputeBytes(const KernelTable& table, const Layout& layout) {
  // Padding can expand one element to a panel's column pair, and that size must not overflow.
  if (layout.grid().element_count() > kMaxElements / (2 * kMaxPanelRows)) return kMaxElements;
  return RoundUp(PanelBank(table, layout).bytes(), kPageBytes);
}

Panel PanelBank::GetPanel(int64_t matrix, int64_t index, int64_t segment) const {
  const Grid& grid = layout().grid();
  const int64_t first_col = GetFirstColumn(segment);
  const int64_t panel_index = matrix * panel_count() + index;
  const int64_t scale_stride = has_lane_scales_ ? panel_scale_bytes() : 0;
  const int64_t scale_offset =
      has_lane_scales_ ? panel_index * scale_stride + first_col / grid.block.cols *
                                                          GetDtypeInfo(format().scale).bytes *
                                                          kernels_.panel_rows
                       : matrix * (layout().scale_bytes() / grid.matrix_count);
  const int64_t col_alignment = grid.block.cols % 2 == 0 || grid.scale_cols() == 1 ? 2 : 1;
  return {planes_.codes + panel_index * panel_code_bytes() +
              first_col / format().codes_per_byte() * kernels_.panel_rows,
          planes_.scales + scale_offset,
          index * kernels_.panel_rows,
          has_lane_scales_,
          GetGlobalScale(layout(), planes_, matrix) / prescale_,
          &grid,
          panel_code_bytes(),
          scale_stride,
          RoundUp(GetColumnCount(segment), col_alignment),
          RoundUp(grid.block.cols, col_alignment)};
}

// An underflow in a run loses at most 2^-150 times its scale, which is within the error bound for
// scales up to 2. A prescale that raises the smallest code to 1 prevents underflow for any scale.
void PanelBank::ChoosePrescale(const KernelTable& table, const Planes& planes) {
  float max_scale = 0;
  ForEachScale(table, layout(), planes, [&](auto /*values*/, float batch_max) {
    max_scale = std::max(max_scale, batch_max);
  });
  if (max_scale <= 2) return;
  const auto [min_code, max_code] = codec::VisitElement(format(), [](auto element) {
    return std::pair(codec::Decode<element>(1), codec::kMaxValue<element>);
  });
  const float prescale = std::min(std::ldexp(1.0F, std::ilogb(max_scale)), 1 / min_code);
  bool is_exact = prescale * max_code <= kMaxPrescaledCode;
  ForEachScale(table, layout(), planes, [&](auto values, float /*batch_max*/) {
    for (const float scale : values) is_exact &= scale / prescale * prescale == scale;
  });
  has_lane_scales_ = is_exact;
  prescale_ = is_exact ? prescale : 1;
}

void PanelBank::ChooseSegments() {
  constexpr int64_t kMaxSegmentedRows = 1024;
  constexpr int64_t kMinSegmentCols = 4096;
  const Grid& grid = layout().grid();
  if (!has_lane_scales_ || grid.rows > kMaxSegmentedRows || grid.cols < 2 * kMinSegmentCols) return;
  // A segment starts at a block boundary, unless one block spans the row.
  const int64_t alignment = std::lcm(kChunkCols, grid.scale_cols() == 1 ? 1 : grid.block.cols);
  segment_cols_ = RoundUp(CeilDiv(grid.cols, grid.cols / kMinSegmentCols), alignment);
}

void PanelBank::RepackScales(const uint8_t* plane, int64_t matrix, int64_t index) {
  const Grid& grid = layout().grid();
  const int64_t panel_rows = kernels_.panel_rows;
  const int64_t cols = grid.scale_cols();
  uint8_t* destination = planes_.scales + (matrix * panel_count() + index) * panel_scale_bytes();
  codec::VisitScale(format(), [&](auto scale) {
    for (int64_t lane = 0; lane < std::min(panel_rows, grid.rows - index * panel_rows); ++lane) {
      const int64_t first = grid.scale_index(matrix, index * panel_rows + lane, 0);
      for (int64_t col = 0; col < cols; ++col) {
        auto raw = codec::LoadAt<codec::Raw<scale>>(plane, first + col);
        if constexpr (scale == Dtype::kE4m3) raw &= 0x7F;  // The only valid negative scale is -0.
        codec::StoreAt(destination, col * panel_rows + lane, raw);
      }
    }
  });
}

absl::StatusOr<std::unique_ptr<Bank>> PanelBank::Load(CpuContext context, const Layout& layout,
                                                      const Planes& planes) {
  NC_RETURN_IF_ERROR(ValidateWeights(context, layout, planes));
  std::unique_ptr<PanelBank> bank(new PanelBank(context.kernel_table, layout));
  if (bank->has_lane_scales_) bank->ChoosePrescale(context.kernel_table, planes);
  bank->ChooseSegments();
  NC_ASSIGN_OR_RETURN(bank->memory_, MapAnonymous(bank->bytes()));
  MutablePlanes& packed = bank->planes_;
  packed.codes = bank->memory_.get();
  packed.scales = packed.codes + bank->code_bytes();
  packed.global_scales = packed.scales + bank->scale_bytes();
  std::copy_n(planes.global_scales, layout.global_scale_bytes(), packed.global_scales);
  if (!bank->has_lane_scales_) std::copy_n(planes.scales, layout.scale_bytes(), packed.scales);

  const Grid& grid = layout.grid();
  const int64_t panel_rows = bank->kernels_.panel_rows;
  const int64_t row_bytes = grid.cols / layout.format().codes_per_byte();
  const auto repack_panels = [&](int64_t begin, int64_t end) {
    for (int64_t panel_index = begin; panel_index < end; ++panel_index) {
      const int64_t matrix = panel_index / bank->panel_count();
      const int64_t index = panel_index % bank->panel_count();
      bank->kernels_.repack(planes.codes + (matrix * grid.rows + index * panel_rows) * row_bytes,
                            std::min(panel_rows, grid.rows - index * panel_rows), grid.cols,
                            packed.codes + panel_index * bank->panel_code_bytes());
      if (bank->has_lane_scales_) bank->RepackScales(planes.scales, matrix, index);
    }
  };
  context.pool.ParallelFor(bank->total_panel_count(), 4 * grid.element_count(), repack_panels);
  return bank;
}

}  // namespace narrowcast::cpu

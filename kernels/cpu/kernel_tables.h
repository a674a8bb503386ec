// The vector kernels of one CPU level, as function pointers. simd/ defines them for each level.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/cpu/tiling.h"
#include "narrowcast/activation.h"
#include "narrowcast/codec/scale.h"
#include "narrowcast/linear_rows.h"
#include "narrowcast/platform/stream_copy.h"

namespace narrowcast::cpu {

// The arguments for encoding or decoding one tile. The pointers address the tile's first element.
struct TilePass {
  const Tile& tile;
  const ColumnFactors& factors;
  const uint8_t* input;
  uint8_t* output;
  const uint8_t* next_input;  // The next tile's input, for prefetching.
  bool stream;                // Whether to use non-temporal stores.
};

struct QuantizeKernels {
  // Writes each block's amax and returns their maximum, which is non-finite if any element is.
  float (*compute_amax)(const Tile& tile, const uint8_t* input, float* amax);
  void (*choose_scales)(const float* amax, int64_t count, const codec::ScaleParams& params,
                        float global_scale, uint8_t* scales);
  // Replaces the default scales of `count` consecutive blocks with those of Rule::kSearch.
  void (*search_scales)(const uint8_t* input, int64_t count, float global_scale, uint8_t* scales);
  // Computes the factors that `encode` multiplies by.
  void (*compute_reciprocals)(const uint8_t* scales, int64_t count, float global_scale,
                              float* factors);
  void (*encode)(const TilePass& pass);
  // An optional fast path that scales by subtracting from exponents. It does not support per-column
  // factors, and `compute_offsets` returns false if it does not support the tile's scales.
  bool (*compute_offsets)(const uint8_t* scales, const float* amax, int64_t count, float* factors);
  void (*encode_by_offset)(const TilePass& pass);
};

struct DequantizeKernels {
  // Computes the factors for `decode`. Returns their maximum, or NaN if a scale is invalid.
  float (*decode_scales)(const uint8_t* scales, int64_t count, float global_scale, float* factors);
  // Only validates if `pass.output` is null. Returns false for a reserved code or, with
  // `check_range`, a value above kDequantizeLimit. Without it, all values must fit the output.
  bool (*decode)(const TilePass& pass, bool check_range);
};

// The maximum element count in one call of a cast kernel.
inline constexpr int64_t kCastBatchSize = 256;

struct CastKernels {
  // Converts to codec::Wide values. Null if the input already has that type.
  void (*widen)(const uint8_t* input, int64_t count, uint8_t* wide);
  // Returns false if an element is invalid.
  bool (*narrow)(const uint8_t* wide, int64_t count, Overflow mode, uint8_t* output);
  // An optional fast path for a full batch, which reads the output of `widen_to_f32` if that is
  // set. Returns false, with `output` unspecified, if an element is NaN or out of range.
  bool (*cast_in_range)(const uint8_t* input, uint8_t* output, bool stream);
  void (*widen_to_f32)(const uint8_t* input, int64_t count, uint8_t* output);
};

// The number of columns in one step of packing activations or decoding weights.
inline constexpr int64_t kChunkCols = 128;
inline constexpr int64_t kMaxPanelRows = 64;
// The maximum number of activation rows in one call of RowKernels::multiply.
inline constexpr int64_t kMaxBatchRows = 264;

// One segment of LinearKernels::panel_rows consecutive rows of a weight matrix; see PanelBank.
struct Panel {
  const uint8_t* codes;
  const uint8_t* scales;
  int64_t first_row;
  // If true, `scales` is this panel's [scale column][row] array. Otherwise it is the matrix's scale
  // plane, and weights are scaled during decoding.
  bool has_lane_scales;
  float scale_multiplier;
  const Grid* grid;
  int64_t code_stride;  // Bytes between the codes of consecutive panels.
  int64_t scale_stride;
  // The widths of the segment and of a block, rounded up to even if that does not pair columns from
  // different blocks.
  int64_t cols;
  int64_t block_cols;

  // The number of rows from `first_row` to the end of the matrix.
  int64_t row_count() const { return grid->rows - first_row; }
  // Whether the two columns of every pair share a scale, which is applied to their sum.
  bool has_column_pairs() const { return has_lane_scales && block_cols % 2 == 0; }
};

// The kernels of one multiplication method.
struct RowKernels {
  int64_t activation_bytes;
  // Writes the row's activations times `prescale`, in chunks that are `chunk_stride` bytes apart.
  void (*pack)(const LinearRow& row, int64_t cols, float prescale, uint8_t* packed,
               int64_t chunk_stride);
  // Multiplies `count` rows, packed as [chunk][row][kChunkCols], by `panel_count` panels.
  void (*multiply)(const Panel& first_panel, int64_t panel_count, const uint8_t* packed,
                   const LinearRow* rows, int64_t count);
};

struct LinearKernels {
  int64_t panel_rows;
  // Transposes `rows` x `cols` codes into `panel`, which must be zeroed.
  void (*repack)(const uint8_t* codes, int64_t rows, int64_t cols, uint8_t* panel);
  // Adds the rows of `sums`, which is [segment_count][count], in order, and writes the row's
  // output.
  void (*sum_segments)(const LinearRow& row, float* sums, int64_t segment_count, int64_t count);
  RowKernels f32_fma;
  // Optional bf16 dot products, for panels with column pairs and rows that pass `can_use_bf16_dot`.
  RowKernels bf16_dot;
  bool (*can_use_bf16_dot)(const LinearRow& row, int64_t cols);
};

struct MlpKernels {
  // Writes `cols` activated values. `sums` holds the gate and up projections as `gate_layout`
  // describes, with a separate gate stored as if it were concatenated.
  void (*activate)(const Activation& activation, GateLayout gate_layout, const float* sums,
                   int64_t cols, Dtype output_dtype, uint8_t* output);
  // Writes the weighted sum of rows of f32 that are `term_stride` bytes apart, added in order. An
  // f32 `output` may be the first row.
  void (*sum_terms)(const uint8_t* terms, int64_t term_stride, absl::Span<const float> weights,
                    int64_t cols, Dtype output_dtype, uint8_t* output);
};

struct KernelTable {
  const char* name;
  QuantizeKernels (*select_quantize)(Dtype input, const Format& format);
  DequantizeKernels (*select_dequantize)(const Format& format, Dtype output);
  CastKernels (*select_cast)(Dtype input, Dtype output);
  LinearKernels (*select_linear)(const Format& format);
  MlpKernels (*select_mlp)();
};

// Returns the tables of the levels that this CPU supports, fastest first.
std::vector<KernelTable> GetSupportedKernelTables();

}  // namespace narrowcast::cpu

// The format table. It depends only on the standard library, so device code can include it.
#pragma once

#include <array>
#include <cstdint>

#include "narrowcast/dtype.h"

namespace narrowcast {

inline constexpr int64_t kMaxBlockDimension = INT32_MAX;

// The shape of the elements that share a scale. Either dimension may exceed the matrix's.
struct Block {
  int64_t rows;
  int64_t cols;

  friend constexpr bool operator==(Block, Block) = default;
};

// How a block's scale is chosen; see docs/formats.md. The first four rules derive an e8m0 scale
// from the block's largest magnitude, and kNearest an e4m3 scale. kSearch selects the adjacent
// scale that minimizes the block's squared error. kCalibrated selects scales and codes that
// minimize the error weighted by a Hessian; see calibrated_plan.h.
enum class Rule : uint8_t { kRceil, kFloor, kEven, kCeil, kNearest, kSearch, kCalibrated };

struct Format {
  const char* name;
  const char* alias;  // Empty if there is none.
  Dtype element;
  Dtype scale;  // e8m0, f32, or e4m3 combined with one f32 global scale per matrix.
  Block block;  // The default block shape.
  bool fixed_block;
  float target;  // The value that a block's largest magnitude is scaled to, by default.

  // Whether the format has a choice of rules that need no Hessian.
  constexpr bool has_rule() const { return scale != Dtype::kF32; }
  constexpr Rule default_rule() const { return has_global_scale() ? Rule::kNearest : Rule::kRceil; }
  constexpr bool supports_calibration() const { return !has_target(); }
  constexpr bool supports_rule(Rule rule) const {
    if (rule == Rule::kCalibrated) return supports_calibration();
    if (rule == Rule::kSearch) return has_rule() && codes_per_byte() == 2;
    return scale == (rule == Rule::kNearest ? Dtype::kE4m3 : Dtype::kE8m0);
  }
  constexpr bool has_global_scale() const { return scale == Dtype::kE4m3; }
  constexpr bool has_target() const { return GetDtypeInfo(element).kind == DtypeKind::kHiFloat; }
  // With two codes per byte, the even column is the low nibble and rows have no partial blocks.
  constexpr int codes_per_byte() const { return 8 / GetDtypeInfo(element).bits; }
};

inline constexpr std::array<Format, 7> kFormats = {{
    {"block_fp8", "", Dtype::kE4m3, Dtype::kE8m0, {128, 128}, false, 448},
    {"fp4_planar", "mxfp4", Dtype::kE2m1, Dtype::kE8m0, {1, 32}, true, 6},
    {"mxfp8", "", Dtype::kE4m3, Dtype::kE8m0, {1, 32}, true, 448},
    {"block_fp8_f32", "", Dtype::kE4m3, Dtype::kF32, {128, 128}, false, 448},
    {"nvfp4", "", Dtype::kE2m1, Dtype::kE4m3, {1, 16}, true, 6},
    {"hif8", "", Dtype::kHif8, Dtype::kF32, {1, kMaxBlockDimension}, false, 15},
    {"hif8_rank", "", Dtype::kHif8Rank, Dtype::kF32, {1, kMaxBlockDimension}, false, 15},
}};

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

// A stack of matrices divided into blocks: the shape of a tensor as the kernels use it.
struct Grid {
  int64_t matrix_count;
  int64_t rows;
  int64_t cols;
  Block block;

  constexpr int64_t scale_rows() const { return CeilDiv(rows, block.rows); }
  constexpr int64_t scale_cols() const { return CeilDiv(cols, block.cols); }
  constexpr int64_t element_count() const { return matrix_count * rows * cols; }
  constexpr int64_t scale_count() const { return matrix_count * scale_rows() * scale_cols(); }
  constexpr int64_t element_index(int64_t matrix, int64_t row, int64_t col) const {
    return (matrix * rows + row) * cols + col;
  }
  constexpr int64_t scale_index(int64_t matrix, int64_t row, int64_t col) const {
    return (matrix * scale_rows() + row / block.rows) * scale_cols() + col / block.cols;
  }
};

// The buffers of a quantized tensor: little-endian, row-major, at any alignment. `global_scales`
// holds one f32 per matrix, and is unused if the format has no global scale.
template <typename Byte>
struct BasicPlanes {
  Byte* codes = nullptr;
  Byte* scales = nullptr;
  Byte* global_scales = nullptr;

  // NOLINTNEXTLINE(google-explicit-constructor): mirrors the conversion of T* to const T*.
  constexpr operator BasicPlanes<const Byte>() const { return {codes, scales, global_scales}; }
};
using Planes = BasicPlanes<const uint8_t>;
using MutablePlanes = BasicPlanes<uint8_t>;

// Why an element is invalid. If several kinds apply to one element, the first is reported.
enum class ElementErrorKind : uint8_t {
  kNone,
  kNonfiniteInput,  // Quantize: the input is NaN or Inf.
  kInvalidScale,    // The scale or global scale is NaN, Inf or negative.
  kReservedCode,    // The code is NaN or Inf.
  kF32Overflow,     // The product of the code and the scale is not a finite f32.
  kOutputOverflow,  // Dequantize: the value exceeds 9/8 of the output dtype's maximum.
  kCastNan,         // Cast: the input is NaN, and the target has no NaN.
  kCastOverflow,    // Cast with Overflow::kDefault: out of range, and the target has no Inf.
};

// The invalid element with the lowest row-major index in a call.
struct ElementError {
  ElementErrorKind kind;
  int64_t index;
};

}  // namespace narrowcast

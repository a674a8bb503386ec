#include "narrowcast/weight_reader.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <numeric>
#include <vector>

#include "absl/strings/str_cat.h"
#include "checkpoint/conventions.h"
#include "checkpoint/convert/global_scale.h"
#include "checkpoint/safetensors/file.h"
#include "checkpoint/transpose.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"

namespace narrowcast {
namespace {

constexpr int64_t kCacheLineBytes = 64;

// Returns a block dimension such that each block from `start` is inside one stored block.
int64_t AlignBlockDimension(int64_t dimension, int64_t start, int64_t length) {
  const bool is_in_one_block = start / dimension == (start + length - 1) / dimension;
  return is_in_one_block ? dimension : std::gcd(dimension, start);
}

absl::Status ReadSliceScales(const Weight& weight, const TensorSlice& slice, const Grid& chunk,
                             ByteSpan output) {
  const Grid& grid = weight.layout->grid();
  const Block block = grid.block;
  const int64_t start = grid.scale_index(slice.matrix, slice.row, slice.col);
  if (chunk.block == block) {
    return checkpoint::ReadScales(weight, start, slice.matrix_count * chunk.scale_rows(),
                                  chunk.scale_cols(), output.data());
  }
  const int64_t width = GetDtypeInfo(weight.layout->format().scale).bytes;
  const int64_t top = slice.row % block.rows, left = slice.col % block.cols;
  const Grid covered{1, top + slice.rows, left + slice.cols, block};
  Bytes stored(covered.scale_count() * width);
  NC_RETURN_IF_ERROR(checkpoint::ReadScales(weight, start, covered.scale_rows(),
                                            covered.scale_cols(), stored.data()));
  uint8_t* next = output.data();
  for (int64_t row = top; row < covered.rows; row += chunk.block.rows) {
    for (int64_t col = left; col < covered.cols; col += chunk.block.cols) {
      next = std::copy_n(&stored[covered.scale_index(0, row, col) * width], width, next);
    }
  }
  return absl::OkStatus();
}

// compressed-tensors multiplies a code by (scale / stored), but nvfp4 by (scale * global scale).
// The results differ by an ulp, which changes bf16 ties. To match compressed-tensors, this rewrites
// `chunk` into `buffer` as e4m3 codes with those quotients as f32 scales.
absl::StatusOr<QuantizedView> ConvertToFp8(const Client& client, const QuantizedView& chunk,
                                           const std::vector<float>& stored, ByteSpan buffer) {
  constexpr std::array<uint8_t, 16> kE2m1ToE4m3 = {0x00, 0x30, 0x38, 0x3C, 0x40, 0x44, 0x48, 0x4C,
                                                   0x80, 0xB0, 0xB8, 0xBC, 0xC0, 0xC4, 0xC8, 0xCC};
  const ByteSpan scales = buffer.first(chunk.scales.size() * sizeof(float));
  const ByteSpan codes = buffer.subspan(scales.size(), 2 * chunk.data.size());
  NC_RETURN_IF_ERROR(client.CastInto({Dtype::kE4m3, {std::ssize(chunk.scales)}, chunk.scales},
                                     Dtype::kF32, scales));
  float* scale = reinterpret_cast<float*>(scales.data());
  for (const float divisor : stored) {
    for (size_t i = 0; i < chunk.scales.size() / stored.size(); ++i) *scale++ /= divisor;
  }
  uint8_t* next = codes.data();
  for (const uint8_t pair : chunk.data) {
    *next++ = kE2m1ToE4m3[pair & 15];
    *next++ = kE2m1ToE4m3[pair >> 4];
  }
  return QuantizedView{"block_fp8_f32", chunk.shape, chunk.block, codes, scales};
}

// `Bits` has the width of the elements. A magnitude above `infinity` is a NaN.
template <typename Bits>
absl::StatusOr<int64_t> CountInfiniteElements(const FileRange& tensor, int64_t start,
                                              ByteView bytes, Bits infinity) {
  const auto get_magnitude = [&](size_t index) {
    Bits bits = 0;
    std::memcpy(&bits, bytes.data() + index * sizeof(Bits), sizeof(Bits));
    return static_cast<Bits>(bits & std::numeric_limits<Bits>::max() >> 1);
  };
  const size_t element_count = bytes.size() / sizeof(Bits);
  Bits largest = 0;  // This loop has no branch, so it is vectorized.
  for (size_t i = 0; i < element_count; ++i) largest = std::max(largest, get_magnitude(i));
  int64_t infinity_count = 0;
  for (size_t i = 0; largest >= infinity && i < element_count; ++i) {
    infinity_count += get_magnitude(i) == infinity;
    if (get_magnitude(i) <= infinity) continue;
    return checkpoint::MakeError(
        "the tensor %s in %s has a NaN at element %d; repair the checkpoint or download it again",
        Quote(tensor.name), Quote(tensor.file->path.native()), start / sizeof(Bits) + i);
  }
  return infinity_count;
}

}  // namespace

absl::StatusOr<int64_t> CountInfinities(const FileRange& tensor, int64_t start, ByteView bytes) {
  const auto count = [&](auto infinity) {
    return CountInfiniteElements(tensor, start, bytes, infinity);
  };
  if (tensor.dtype == "BF16") return count(uint16_t{0x7F80});
  if (tensor.dtype == "F16") return count(uint16_t{0x7C00});
  if (tensor.dtype == "F32") return count(uint32_t{0x7F80'0000});
  if (tensor.dtype == "F64") return count(uint64_t{0x7FF0} << 48);
  return 0;
}

Grid MakeGrid(const Shape& shape) {
  Grid grid{
      1, shape.size() > 1 ? shape[shape.size() - 2] : 1, shape.empty() ? 1 : shape.back(), {1, 1}};
  for (size_t axis = 0; axis + 2 < shape.size(); ++axis) grid.matrix_count *= shape[axis];
  return grid;
}

absl::Status AnnotateWithWeight(const absl::Status& status, std::string_view name,
                                const Grid& chunk, const ChunkOrigin& origin, Dtype output) {
  if (status.ok()) return status;
  absl::Status rebased = status;
  if (const std::optional<int64_t> index = FaultIndex(status)) {
    // A status does not store its ElementErrorKind, but each kind has a distinct message.
    using enum ElementErrorKind;
    for (auto kind :
         {kNonfiniteInput, kInvalidScale, kReservedCode, kF32Overflow, kOutputOverflow}) {
      if (MakeElementError({kind, *index}, chunk, {}, output).message() == status.message()) {
        rebased = MakeElementError({kind, *index}, chunk, origin, output);
      }
    }
  }
  return {rebased.code(), absl::StrCat(Quote(name), ": ", rebased.message())};
}

absl::StatusOr<ByteSpan> ScratchBuffer::Reserve(const Client& client, int64_t bytes) {
  if (!buffer_ || std::ssize(buffer_->bytes()) < bytes) {
    buffer_.reset();
    // Registering a region takes several RPCs, whereas untouched pages use no memory.
    NC_ASSIGN_OR_RETURN(buffer_, client.Allocate(RoundUp(bytes + 1, int64_t{4} << 20)));
  }
  return buffer_->bytes().first(bytes);
}

absl::StatusOr<ByteSpan> WeightReader::Dequantize(const Weight& weight,
                                                  const TensorSlice& requested, Dtype dtype) {
  const Format& format = weight.layout->format();
  const Grid& grid = weight.layout->grid();
  // A format with a fixed block can be sliced only at block boundaries.
  const int64_t stored_codes_per_byte = weight.encoding == PlaneEncoding::kInt4 ? 2 : 1;
  const int64_t alignment = format.fixed_block ? grid.block.cols : stored_codes_per_byte;
  TensorSlice slice = requested;
  slice.col -= requested.col % alignment;
  slice.cols = std::min(RoundUp(requested.col + requested.cols, alignment), grid.cols) - slice.col;
  const Block block{AlignBlockDimension(grid.block.rows, slice.row, slice.rows),
                    AlignBlockDimension(grid.block.cols, slice.col, slice.cols)};
  const Shape shape = {slice.matrix_count, slice.rows, slice.cols};
  NC_ASSIGN_OR_RETURN(const Layout layout, Layout::Create(format.name, shape, block));
  const Grid& chunk = layout.grid();

  NC_ASSIGN_OR_RETURN(std::vector<float> stored,
                      checkpoint::ReadStoredGlobalScales(weight, slice.matrix, slice.matrix_count));
  // narrowcast computes only reciprocals for which division and multiplication agree in bf16, but
  // it copies those of the layers that it keeps.
  const auto is_safe = [](float divisor) { return checkpoint::IsReciprocalSafe(1 / divisor); };
  const bool use_fp8 = weight.stores_reciprocal &&
                       !(weight.is_written_by_narrowcast && std::ranges::all_of(stored, is_safe));
  const int64_t plane_bytes = RoundUp(layout.bytes(), kCacheLineBytes);
  const int64_t fp8_bytes = use_fp8 ? chunk.element_count() + 4 * chunk.scale_count() : 0;
  NC_ASSIGN_OR_RETURN(const ByteSpan buffer, planes_.Reserve(client_, plane_bytes + fp8_bytes));
  const ByteSpan codes = buffer.first(layout.code_bytes());
  const ByteSpan scales = buffer.subspan(codes.size(), layout.scale_bytes());
  const ByteSpan global = buffer.subspan(codes.size() + scales.size(), layout.global_scale_bytes());
  const int64_t start = grid.element_index(slice.matrix, slice.row, slice.col);
  NC_RETURN_IF_ERROR(checkpoint::ReadCodes(weight, start / format.codes_per_byte(),
                                           slice.cols / format.codes_per_byte(), codes));
  NC_RETURN_IF_ERROR(ReadSliceScales(weight, slice, chunk, scales));
  QuantizedView input{format.name, layout.shape(), block, codes, scales, global};
  if (use_fp8) {
    NC_ASSIGN_OR_RETURN(input, ConvertToFp8(client_, input, stored, buffer.subspan(plane_bytes)));
  }
  for (float& scale : stored) scale = weight.stores_reciprocal ? 1 / scale : scale;
  std::ranges::copy(AsBytes(stored), global.begin());

  const int64_t width = GetDtypeInfo(dtype).bytes;
  NC_ASSIGN_OR_RETURN(const auto values, values_.Reserve(client_, chunk.element_count() * width));
  NC_RETURN_IF_ERROR(AnnotateWithWeight(client_.DequantizeInto(input, values, {.dtype = dtype}),
                                        weight.name, chunk, {start, grid.rows, grid.cols}, dtype));
  for (int64_t row = 0; row < slice.rows && slice.cols != requested.cols; ++row) {
    std::memmove(&values[row * requested.cols * width],
                 &values[(row * slice.cols + requested.col - slice.col) * width],
                 requested.cols * width);
  }
  return values.first(requested.matrix_count * requested.rows * requested.cols * width);
}

absl::StatusOr<TensorView> WeightReader::Read(const Weight& weight, const TensorSlice& slice,
                                              Dtype dtype) {
  if (!weight.layout && !weight.dense_dtype()) {
    return checkpoint::MakeError("%s is %s, not F32, BF16 or F16", Quote(weight.name),
                                 weight.data.dtype);
  }
  const Shape shape = {slice.matrix_count, slice.rows, slice.cols};
  TensorView view{weight.dense_dtype().value_or(dtype), shape};
  const int64_t element_count = slice.matrix_count * slice.rows * slice.cols;
  if (element_count == 0) return view;
  if (weight.layout) {
    NC_ASSIGN_OR_RETURN(view.data, Dequantize(weight, slice, dtype));
    return view;
  }
  const int64_t width = GetDtypeInfo(view.dtype).bytes;
  NC_ASSIGN_OR_RETURN(const ByteSpan values, values_.Reserve(client_, element_count * width));
  const Grid grid = MakeGrid(weight.shape);
  const int64_t start = grid.element_index(slice.matrix, slice.row, slice.col);
  NC_RETURN_IF_ERROR(
      weight.data.Read(start * width, slice.cols * width, grid.cols * width, values));
  view.data = values;
  return view;
}

absl::StatusOr<TensorView> WeightReader::ReadTransposed(const Weight& weight,
                                                        const TensorSlice& slice, Dtype dtype) {
  const auto [matrix, row, col, matrix_count, rows, cols] = slice;
  const TensorSlice swapped{matrix, col, row, matrix_count, cols, rows};
  NC_ASSIGN_OR_RETURN(const TensorView stored, Read(weight, swapped, dtype));
  NC_ASSIGN_OR_RETURN(const ByteSpan values, transposed_.Reserve(client_, std::ssize(stored.data)));
  const auto transpose = stored.dtype == Dtype::kF32 ? checkpoint::Transpose<uint32_t>
                                                     : checkpoint::Transpose<uint16_t>;
  const int64_t matrix_bytes = rows * cols * GetDtypeInfo(stored.dtype).bytes;
  for (int64_t start = 0; start < std::ssize(values); start += matrix_bytes) {
    transpose(&stored.data[start], cols, rows, &values[start]);
  }
  return TensorView{stored.dtype, {matrix_count, rows, cols}, values};
}

}  // namespace narrowcast

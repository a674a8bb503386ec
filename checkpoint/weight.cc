// The sizes of a Weight, and the functions that read its planes.
#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "checkpoint/conventions.h"
#include "checkpoint/safetensors/file.h"
#include "checkpoint/transpose.h"
#include "narrowcast/checkpoint.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"

namespace narrowcast {
namespace checkpoint {
namespace {

// Like FileRange::Read with rows that are `stride` apart, for a `plane` that stores each matrix of
// `matrix_rows` x `stride` bytes transposed.
absl::Status ReadTransposedRows(const FileRange& plane, int64_t matrix_rows, int64_t start,
                                int64_t row_bytes, int64_t stride, absl::Span<uint8_t> output) {
  std::vector<uint8_t> stored;
  while (!output.empty()) {
    const int64_t matrix = start / stride / matrix_rows, top = start / stride % matrix_rows;
    const int64_t row_count = std::min(std::ssize(output) / row_bytes, matrix_rows - top);
    stored.resize(row_count * row_bytes);
    NC_RETURN_IF_ERROR(plane.Read((matrix * stride + start % stride) * matrix_rows + top, row_count,
                                  matrix_rows, absl::MakeSpan(stored)));
    Transpose<uint8_t>(stored.data(), row_bytes, row_count, output.data());
    output.remove_prefix(stored.size());
    start += row_count * stride;
  }
  return absl::OkStatus();
}

// The packed codes are read into the second half of `output`, which the expansion never overtakes.
absl::Status ReadInt4Rows(const FileRange& plane, int64_t start, int64_t row_bytes, int64_t stride,
                          absl::Span<uint8_t> output) {
  constexpr std::array<uint8_t, 16> kInt4ToE4m3 = {0xD0, 0xCE, 0xCC, 0xCA, 0xC8, 0xC4, 0xC0, 0xB8,
                                                   0x00, 0x38, 0x40, 0x44, 0x48, 0x4A, 0x4C, 0x4E};
  const absl::Span<uint8_t> packed = output.subspan(output.size() / 2);
  NC_RETURN_IF_ERROR(plane.Read(start / 2, row_bytes / 2, stride / 2, packed));
  uint8_t* next = output.data();
  for (const uint8_t pair : packed) {
    *next++ = kInt4ToE4m3[pair & 15];
    *next++ = kInt4ToE4m3[pair >> 4];
  }
  return absl::OkStatus();
}

// Fills `output` with copies of a scalar that all the matrices of a stack share.
absl::Status ReadSharedScalar(const FileRange& scalar, absl::Span<uint8_t> output) {
  NC_RETURN_IF_ERROR(scalar.Read(0, output.subspan(0, scalar.bytes)));
  for (size_t i = scalar.bytes; i < output.size(); ++i) output[i] = output[i - scalar.bytes];
  return absl::OkStatus();
}

}  // namespace

absl::Status ReadCodes(const Weight& weight, int64_t start, int64_t row_bytes,
                       absl::Span<uint8_t> output) {
  const Grid& grid = weight.layout->grid();
  const int64_t stride = grid.cols / weight.layout->format().codes_per_byte();
  switch (weight.encoding) {
    case PlaneEncoding::kTransposed:
      return ReadTransposedRows(weight.data, grid.rows, start, row_bytes, stride, output);
    case PlaneEncoding::kInt4:
      return ReadInt4Rows(weight.data, start, row_bytes, stride, output);
    case PlaneEncoding::kNative:
      break;
  }
  return weight.data.Read(start, row_bytes, stride, output);
}

absl::Status ReadScales(const Weight& weight, int64_t start, int64_t rows, int64_t cols,
                        uint8_t* output) {
  const Dtype dtype = *ParseStoredDtype(weight.scales.dtype);
  const int64_t width = GetDtypeInfo(dtype).bytes;
  const int64_t count = rows * cols;
  const bool convert = width != GetDtypeInfo(weight.layout->format().scale).bytes;
  std::vector<uint8_t> bytes(convert ? count * width : 0);
  const int64_t stride = weight.layout->grid().scale_cols() * width;
  const auto destination = absl::MakeSpan(convert ? bytes.data() : output, count * width);
  if (weight.scales.bytes == width) {
    NC_RETURN_IF_ERROR(ReadSharedScalar(weight.scales, destination));
  } else if (weight.encoding == PlaneEncoding::kTransposed && width == 1) {
    // Wider scales are one row or one column, which is its own transpose in memory.
    NC_RETURN_IF_ERROR(ReadTransposedRows(weight.scales, weight.layout->grid().scale_rows(), start,
                                          cols, stride, destination));
  } else {
    NC_RETURN_IF_ERROR(weight.scales.Read(start * width, cols * width, stride, destination));
  }
  for (int64_t i = 0; i < count && convert; ++i) {
    if (dtype == Dtype::kF32) {
      uint32_t bits = 0;
      std::memcpy(&bits, &bytes[i * width], sizeof(bits));
      output[i] = bits >> 23;
      if (bits == ConvertE8m0ToF32Bits(output[i])) continue;
      return MakeError("%s must contain powers of two, got %g", Quote(weight.scales.name),
                       std::bit_cast<float>(bits));
    }
    const auto bits = static_cast<uint16_t>(bytes[2 * i] | bytes[2 * i + 1] << 8);
    const float value = dtype == Dtype::kF16 ? static_cast<float>(std::bit_cast<_Float16>(bits))
                                             : std::bit_cast<float>(uint32_t{bits} << 16);
    std::memcpy(output + i * sizeof(value), &value, sizeof(value));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<float>> ReadStoredGlobalScales(const Weight& weight, int64_t start,
                                                          int64_t count) {
  std::vector<float> scales(weight.layout->format().has_global_scale() ? count : 0);
  const absl::Span bytes(reinterpret_cast<uint8_t*>(scales.data()), scales.size() * sizeof(float));
  NC_RETURN_IF_ERROR(weight.global_scale.bytes == sizeof(float)
                         ? ReadSharedScalar(weight.global_scale, bytes)
                         : weight.global_scale.Read(start * sizeof(float), bytes));
  return scales;
}

}  // namespace checkpoint

std::string FormatBlock(Block block) {
  const auto format = [](int64_t n) { return n == kMaxBlockDimension ? "all" : absl::StrCat(n); };
  return absl::StrCat(format(block.rows), "x", format(block.cols));
}

absl::StatusOr<Block> ParseBlock(std::string_view text) {
  const auto parse = [](std::string_view token) {
    int64_t size = kMaxBlockDimension;
    const bool is_valid = token == "all" || absl::SimpleAtoi(token, &size);
    return is_valid && size <= kMaxBlockDimension ? size : 0;
  };
  const std::pair<std::string_view, std::string_view> tokens =
      absl::StrSplit(text, absl::MaxSplits('x', 1));
  const Block block{parse(tokens.first), parse(tokens.second)};
  if (block.rows > 0 && block.cols > 0) return block;
  return checkpoint::MakeError(
      "a block must be ROWSxCOLS, such as 128x128 or 1xall, with dimensions from 1 to %d; got %s",
      kMaxBlockDimension, Quote(text));
}

int64_t Weight::element_count() const { return CountElements(shape, name).value_or(0); }

Shape Weight::dense_shape() const {
  Shape dense = shape;
  if (transposed && layout) std::swap(dense[dense.size() - 2], dense.back());
  return dense;
}

int64_t Weight::stored_bytes() const {
  int64_t bytes = data.bytes + scales.bytes + global_scale.bytes;
  for (const FileRange& range : activation_scales) bytes += range.bytes;
  return bytes;
}

std::string_view Weight::stored_format_name() const {
  return encoding == PlaneEncoding::kInt4 ? "int4" : layout->format().name;
}

std::optional<Dtype> Weight::dense_dtype() const {
  const std::optional<Dtype> dtype = ParseStoredDtype(data.dtype);
  return std::ranges::contains(kDenseDtypes, dtype) ? dtype : std::nullopt;
}

absl::Status ReadPlanes(const Weight& weight, const MutablePlanes& planes) {
  if (!weight.layout) return checkpoint::MakeError("%s is not quantized", Quote(weight.name));
  const Grid& grid = weight.layout->grid();
  NC_RETURN_IF_ERROR(
      checkpoint::ReadCodes(weight, 0, weight.layout->code_shape().back(),
                            absl::MakeSpan(planes.codes, weight.layout->code_bytes())));
  NC_RETURN_IF_ERROR(checkpoint::ReadScales(weight, 0, grid.matrix_count * grid.scale_rows(),
                                            grid.scale_cols(), planes.scales));
  NC_ASSIGN_OR_RETURN(const auto stored_scales,
                      checkpoint::ReadStoredGlobalScales(weight, 0, grid.matrix_count));
  for (size_t i = 0; i < stored_scales.size(); ++i) {
    const float scale = weight.stores_reciprocal ? 1 / stored_scales[i] : stored_scales[i];
    std::memcpy(planes.global_scales + i * sizeof(scale), &scale, sizeof(scale));
  }
  return absl::OkStatus();
}

}  // namespace narrowcast

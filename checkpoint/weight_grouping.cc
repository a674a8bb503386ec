// Recognizes the quantized weights among the tensors of a checkpoint.
#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "checkpoint/conventions.h"
#include "checkpoint/safetensors/file.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::checkpoint {
namespace {

constexpr int64_t kInt4CodesPerWord = 8;

// A tensor follows the first convention that it matches.
std::vector<Convention> ListReadableConventions() {
  const auto get_written = [](std::string_view format) {
    return GetConvention(*ParseFormat(format).value());
  };
  // clang-format off
  return {
      get_written("block_fp8"), get_written("fp4_planar"), get_written("nvfp4"),
      GetGptOssConvention(), get_written("hif8_rank"), get_written("hif8"),
      {"fp8", "", "", "_scale_inv", "", "I8 F4", kE8m0Dtypes, "fp4_planar"},
      {"deepseek-v4", "weight", "weight", "scale", "", "F8_E4M3", "F8_E8M0 F32"},
      {"deepseek-v4", "weight", "weight", "scale", "", "I8 F4", "F8_E8M0", "fp4_planar"},
      {"mistral", "weight", "weight", "qscale_weight", "", "F8_E4M3", kFp8ScaleDtypes},
      {"modelopt", "", "", "_scale", "_scale_2", "U8", "F8_E4M3", "nvfp4"},
      {.name = "modelopt", .scales = "_weight_scale", .global_scale = "_weight_scale_2",
       .code_dtypes = "U8", .scale_dtypes = "F8_E4M3", .format = "nvfp4", .transposed = true,
       .shares_scales = true, .encoding = PlaneEncoding::kTransposed},
      {.name = "modelopt", .scales = "_weight_scale", .code_dtypes = "F8_E4M3",
       .scale_dtypes = "F32 BF16 F16", .transposed = true, .shares_scales = true,
       .encoding = PlaneEncoding::kTransposed},
      {.name = "compressed-tensors", .scales = "_scale", .code_dtypes = "F8_E4M3",
       .scale_dtypes = kFp8ScaleDtypes, .mixes_blocks = true},
      {.name = "compressed-tensors", .codes = "_packed", .scales = "_scale", .code_dtypes = "I32",
       .scale_dtypes = "F32 BF16 F16", .format = "block_fp8_f32", .encoding = PlaneEncoding::kInt4},
      {.name = "gpt-oss", .codes = ".blocks", .scales = ".scales", .code_dtypes = "U8",
       .scale_dtypes = kE8m0Dtypes, .format = "fp4_planar", .splits_blocks = true}};
}

// These tensors are in the same module as "weight", or are suffixes of the name of a stack.
constexpr std::array kActivationScales = {"input_scale", "input_global_scale", "activation_scale",
                                          "input_scale_ub", "qscale_act"};

// Name suffixes that occur only in the tensors of a quantized weight.
constexpr std::array kQuantizedSuffixes = {
    "weight_packed", "weight_uint8", "weight_hif8", "weight_scale", "weight_scale_2",
    "weight_global_scale", "_scale_inv", "weight_zero_point", "weight_g_idx", "pre_quant_scale",
    "qweight", "qzeros", "weight.absmax", ".SCB", "qscale_weight"};
// clang-format on

bool IsListed(std::string_view dtype, std::string_view list) {
  return absl::c_linear_search(absl::StrSplit(list, ' '), dtype);
}

// Returns the block dimension that divides `extent` into `count` blocks: the unique such power of
// two, or else an exact divisor. Returns 0 if neither exists.
int64_t InferBlockDimension(int64_t extent, int64_t count) {
  if (count <= 1) return kMaxBlockDimension;
  const auto dimension = static_cast<int64_t>(std::bit_ceil<uint64_t>(CeilDiv(extent, count)));
  if (CeilDiv(extent, dimension) == count) return dimension;
  return extent % count == 0 ? extent / count : 0;
}

bool IsScalar(const FileRange& tensor) {
  return std::ranges::all_of(tensor.shape, [](int64_t extent) { return extent == 1; });
}

bool MatchesScaleShape(const Convention& convention, const Layout& layout,
                       const FileRange& scales) {
  const Grid& grid = layout.grid();
  if (convention.shares_scales && IsScalar(scales)) return grid.scale_count() == grid.matrix_count;
  Shape actual = scales.shape, expected = layout.scale_shape();
  if (convention.encoding == PlaneEncoding::kTransposed) {
    std::swap(expected[expected.size() - 2], expected.back());
  }
  // Other tools often omit dimensions of size 1.
  if (actual.size() != expected.size()) {
    std::erase(actual, 1);
    std::erase(expected, 1);
  }
  return actual == expected;
}

std::string_view SelectFp8Format(const Weight& weight, Block block) {
  const FileMetadata& metadata = weight.data.file->metadata;
  if (IsListed(weight.scales.dtype, kE8m0Dtypes)) {
    return block == Block{1, 32} ? "mxfp8" : "block_fp8";
  }
  const auto found = metadata.find(kFormatKey);
  const bool powers_of_two =
      found != metadata.end() && found->second == "block_fp8" && weight.scales.dtype == "F32";
  return powers_of_two ? "block_fp8" : "block_fp8_f32";
}

// Returns the blocks that `weight` may have, most likely first.
std::vector<Block> ListCandidateBlocks(const Convention& convention, const Weight& weight,
                                       std::optional<Block> config_block) {
  const bool is_fp8 = convention.format.empty();
  const Format& format = *ParseFormat(is_fp8 ? "block_fp8" : convention.format).value();
  if (format.fixed_block) return {format.block};
  constexpr Block kPerMatrix{kMaxBlockDimension, kMaxBlockDimension};
  constexpr Block kPerRow{1, kMaxBlockDimension};
  if (convention.encoding == PlaneEncoding::kTransposed) return {kPerMatrix, kPerRow};
  if (convention.encoding == PlaneEncoding::kInt4) {
    // Rounding down rejects a partial group, whose size the shapes do not determine.
    const int64_t group_count = weight.scales.shape.empty() ? 1 : weight.scales.shape.back();
    const int64_t group_size = weight.shape.back() / std::max<int64_t>(group_count, 1);
    return {{1, static_cast<int64_t>(std::bit_floor<uint64_t>(group_size))}, kPerRow};
  }
  const FileMetadata& metadata = weight.data.file->metadata;
  if (const auto found = metadata.find(kBlockKey); found != metadata.end()) {
    return {ParseBlock(found->second).value_or(Block{0, 0})};
  }
  if (!is_fp8) return {format.block};
  if (config_block && !convention.mixes_blocks) return {*config_block};
  std::vector<Block> blocks = {config_block.value_or(format.block), kPerMatrix, kPerRow};
  const size_t rank = weight.shape.size();
  if (const Shape& scales = weight.scales.shape; scales.size() == rank) {
    blocks.push_back({InferBlockDimension(weight.shape[rank - 2], scales[rank - 2]),
                      InferBlockDimension(weight.shape[rank - 1], scales[rank - 1])});
  }
  return blocks;
}

absl::Status InferLayout(const Convention& convention, std::optional<Block> config_block,
                         Weight& weight) {
  Shape& shape = weight.shape;
  if (convention.splits_blocks) {
    if (shape.size() < 3 || shape.back() != 16) return MakeError("is not in 16-byte blocks");
    shape.pop_back();
    shape.back() *= 16;
  }
  if (shape.size() < 2) return MakeError("has scales, but is not a matrix");
  if (convention.encoding == PlaneEncoding::kTransposed) {
    std::swap(shape[shape.size() - 2], shape.back());
  }
  const bool is_fp8 = convention.format.empty();
  if (!is_fp8 && weight.data.dtype != "F4") {
    shape.back() *= ParseFormat(convention.format).value()->codes_per_byte();
  }
  const std::vector<Block> blocks = ListCandidateBlocks(convention, weight, config_block);
  for (const Block block : blocks) {
    auto layout =
        Layout::Create(is_fp8 ? SelectFp8Format(weight, block) : convention.format, shape, block);
    if (!layout.ok() || !MatchesScaleShape(convention, *layout, weight.scales)) continue;
    if (layout->global_scale_bytes() != weight.global_scale.bytes &&
        !(convention.shares_scales && IsScalar(weight.global_scale))) {
      return MakeError("needs one global scale for each matrix, but %s has the shape %s",
                       Quote(weight.global_scale.name), FormatShape(weight.global_scale.shape));
    }
    weight.layout = *std::move(layout);
    return absl::OkStatus();
  }
  return MakeError("has the shape %s, which %s of shape %s does not cover in %s blocks",
                   FormatShape(shape), Quote(weight.scales.name), FormatShape(weight.scales.shape),
                   FormatBlock(blocks.front()));
}

// compressed-tensors packs integers of any width into I32 words, so only the values of the tensor
// "NAME_shape" reveal the width. Erases that tensor, and sets the column count of `weight`.
absl::Status ExtractInt4Shape(TensorMap& tensors, Weight& weight) {
  const auto node = tensors.extract(weight.name + "_shape");
  if (!node || !IsListed(node.mapped().dtype, "I64 I32") || node.mapped().shape != Shape{2} ||
      weight.shape.size() != 2) {
    return MakeError("is not a matrix with its row and column counts in %s",
                     Quote(weight.name + "_shape"));
  }
  const int64_t width = node.mapped().bytes / 2;
  int64_t column_count = 0;
  NC_RETURN_IF_ERROR(node.mapped().Read(
      width, {reinterpret_cast<uint8_t*>(&column_count), static_cast<size_t>(width)}));
  if (column_count % kInt4CodesPerWord != 0 ||
      column_count / kInt4CodesPerWord != weight.shape.back()) {
    return MakeError(
        "packs %d columns into %d words, but only INT4 with 8 columns in every word is supported; "
        "use the model's dense weights",
        column_count, weight.shape.back());
  }
  weight.shape.back() = column_count;
  return absl::OkStatus();
}

// If `codes` follows `convention`, returns its weight and erases its scales from `tensors`.
std::optional<Weight> ExtractWeight(const Convention& convention, const FileRange& codes,
                                    TensorMap& tensors) {
  if (!codes.name.ends_with(convention.codes) || !IsListed(codes.dtype, convention.code_dtypes)) {
    return std::nullopt;
  }
  const std::string stem = codes.name.substr(0, codes.name.size() - convention.codes.size());
  const auto find_tensor = [&](std::string_view suffix, std::string_view dtypes) {
    const auto found = tensors.find(absl::StrCat(stem, suffix));
    return found != tensors.end() && IsListed(found->second.dtype, dtypes) ? found : tensors.end();
  };
  const auto scales = find_tensor(convention.scales, convention.scale_dtypes);
  const bool has_global = !convention.global_scale.empty();
  const auto global_scale = find_tensor(convention.global_scale, "F32");
  if (scales == tensors.end()) return std::nullopt;
  if (has_global && global_scale == tensors.end()) return std::nullopt;

  Weight weight{.name = absl::StrCat(stem, convention.dense),
                .shape = codes.shape,
                .data = codes,
                .convention = convention.name,
                .scales = std::move(tensors.extract(scales).mapped()),
                .encoding = convention.encoding,
                .transposed = convention.transposed,
                .stores_reciprocal = convention.stores_reciprocal,
                .is_written_by_narrowcast = codes.file->metadata.contains(kVersionKey)};
  if (has_global) weight.global_scale = std::move(tensors.extract(global_scale).mapped());
  const std::string prefix = weight.name.ends_with(".weight")
                                 ? weight.name.substr(0, weight.name.rfind('.') + 1)
                                 : weight.name + "_";
  for (const char* suffix : kActivationScales) {
    if (auto node = tensors.extract(prefix + suffix)) {
      weight.activation_scales.push_back(std::move(node.mapped()));
    }
  }
  return weight;
}

// Returns an error message if a tensor that matches no convention is not dense, or else "".
std::string DiagnoseUnmatchedTensor(const FileRange& tensor) {
  const auto has_suffix = [&](std::string_view suffix) { return tensor.name.ends_with(suffix); };
  const bool is_integer_matrix =
      IsListed(tensor.dtype, "I8 U8 I16 U16 I32 U32") && tensor.shape.size() >= 2;
  if (tensor.dtype.starts_with("F8") || tensor.dtype.starts_with("F6_") || tensor.dtype == "F4" ||
      (is_integer_matrix &&
       std::ranges::any_of(std::array{".weight", "_blocks", "_scales"}, has_suffix))) {
    return absl::StrCat("has ", tensor.dtype, " codes, but no scales in a supported convention");
  }
  if (std::ranges::any_of(kQuantizedSuffixes, has_suffix)) {
    return "is part of a quantized weight that is incomplete or in an unsupported convention";
  }
  return "";
}

}  // namespace

std::vector<Weight> GroupWeights(TensorMap tensors, std::optional<Block> config_block) {
  const std::vector<Convention> conventions = ListReadableConventions();
  std::vector<Weight> weights;
  for (auto codes = tensors.begin(); codes != tensors.end();) {
    const size_t count = weights.size();
    for (const Convention& convention : conventions) {
      std::optional<Weight> weight = ExtractWeight(convention, codes->second, tensors);
      if (!weight) continue;
      absl::Status status;
      if (convention.encoding == PlaneEncoding::kInt4) status = ExtractInt4Shape(tensors, *weight);
      if (status.ok()) status = InferLayout(convention, config_block, *weight);
      weight->error_message = status.message();
      weights.push_back(*std::move(weight));
      break;
    }
    codes = weights.size() > count ? tensors.erase(codes) : std::next(codes);
  }
  for (const auto& [name, tensor] : tensors) {
    weights.push_back({.name = name,
                       .shape = tensor.shape,
                       .data = tensor,
                       .error_message = DiagnoseUnmatchedTensor(tensor)});
  }
  std::ranges::stable_sort(weights, {}, &Weight::name);
  for (size_t i = 1; i < weights.size(); ++i) {
    if (weights[i].name == weights[i - 1].name) {
      weights[i].error_message =
          absl::StrCat("is stored a second time, as ", Quote(weights[i - 1].data.name));
    }
  }
  return weights;
}

}  // namespace narrowcast::checkpoint

#include "checkpoint/conventions.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace narrowcast::checkpoint {
namespace {

constexpr Convention kFp8{"fp8", "", "", "_scale_inv", "", "F8_E4M3", kFp8ScaleDtypes};
constexpr Convention kMxfp8{"fp8", "", "", "_scale_inv", "", "F8_E4M3", kE8m0Dtypes};
// clang-format off
constexpr Convention kMxfp4{
    "compressed-tensors", "", "_packed", "_scale", "", "U8", kE8m0Dtypes, "fp4_planar"};
constexpr Convention kNvfp4{
    "compressed-tensors", "", "_packed", "_scale", "_global_scale", "U8", "F8_E4M3", "nvfp4",
    /*stores_reciprocal=*/true};
constexpr Convention kGptOss{
    .name = "gpt-oss", .codes = "_blocks", .scales = "_scales", .code_dtypes = "U8",
    .scale_dtypes = kE8m0Dtypes, .format = "fp4_planar", .splits_blocks = true, .transposed = true};
constexpr Convention kHifp8{"hifp8", "", "_uint8", "_scale", "", "U8", "F32", "hif8_rank"};
constexpr Convention kHif8{"narrowcast", "", "_hif8", "_scale", "", "U8", "F32", "hif8"};
// clang-format on

std::string GetFirstDtype(std::string_view list) { return std::string(list, 0, list.find(' ')); }

}  // namespace

const Convention& GetConvention(const Format& format) {
  for (const Convention* convention : {&kMxfp4, &kNvfp4, &kHifp8, &kHif8}) {
    if (convention->format == format.name) return *convention;
  }
  return format.fixed_block ? kMxfp8 : kFp8;
}

const Convention& GetCompressedTensorsConvention(const Format& format) {
  static constexpr Convention kFloat{"compressed-tensors", "", "", "_scale", "", "F8_E4M3", "F32"};
  static constexpr Convention kMx{"compressed-tensors", "", "", "_scale", "", "F8_E4M3", "U8"};
  if (format.element != Dtype::kE4m3) return GetConvention(format);
  return format.fixed_block ? kMx : kFloat;
}

const Convention& GetGptOssConvention() { return kGptOss; }

const FileRange* FindInputScale(const Weight& weight) {
  const auto found = std::ranges::find_if(weight.activation_scales, [](const FileRange& scale) {
    return scale.name.ends_with(kInputScaleName) && scale.dtype == "F32" &&
           scale.bytes == sizeof(float);
  });
  return found == weight.activation_scales.end() ? nullptr : &*found;
}

std::vector<SafetensorsPlan::Entry> ListStoredTensors(const Convention& convention,
                                                      const std::string& name,
                                                      const Layout& layout) {
  const Grid& grid = layout.grid();
  Shape codes = layout.code_shape();
  if (convention.splits_blocks) {
    codes.back() /= 16;
    codes.push_back(16);
  }
  const std::string scale_dtype = GetFirstDtype(convention.scale_dtypes);
  std::vector<SafetensorsPlan::Entry> tensors = {
      {absl::StrCat(name, convention.codes), GetFirstDtype(convention.code_dtypes), codes,
       layout.code_bytes()},
      {absl::StrCat(name, convention.scales), scale_dtype, layout.scale_shape(),
       grid.scale_count() * GetDtypeInfo(*ParseStoredDtype(scale_dtype)).bytes}};
  if (convention.name == "compressed-tensors" && grid.block.rows == kMaxBlockDimension) {
    tensors.back().shape = {grid.matrix_count};  // The shape of its per-tensor strategy.
  }
  if (layout.format().has_global_scale()) {
    tensors.push_back({absl::StrCat(name, convention.global_scale), "F32", Shape{grid.matrix_count},
                       layout.global_scale_bytes()});
  }
  return tensors;
}

}  // namespace narrowcast::checkpoint

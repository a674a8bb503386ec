#include "checkpoint/plan/precomputed.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "checkpoint/conventions.h"
#include "checkpoint/safetensors/file.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::checkpoint {
namespace {

absl::StatusOr<TensorMap> ListPrecomputedTensors(const fs::path& directory) {
  std::error_code error;
  std::vector<fs::path> paths = ListDirectory(directory, error);
  if (error) return MakeFileError("list", directory, error.value());
  std::ranges::sort(paths);
  TensorMap tensors;
  for (const fs::path& path : paths) {
    if (path.extension() != ".safetensors" || path.filename().native().starts_with('.')) continue;
    NC_ASSIGN_OR_RETURN(const FileRange range, GetFileRange(directory, path.filename()));
    NC_ASSIGN_OR_RETURN(const SafetensorsFile file, SafetensorsFile::Open(path));
    for (const auto& [name, dtype, shape, data, offset] : file.tensors()) {
      const auto [entry, inserted] =
          tensors.try_emplace(name, name, dtype, shape, range.file, offset, std::ssize(data));
      if (inserted) continue;
      return MakeError("the precomputed tensor %s is in both %s and %s; remove one", Quote(name),
                       Quote(entry->second.file->name), Quote(range.name));
    }
  }
  if (tensors.empty()) {
    return MakeError("--precomputed %s has no tensors in .safetensors files",
                     Quote(directory.native()));
  }
  return tensors;
}

// Removes the tensor `name` from `tensors`. A 1-byte `dtype` may also be stored as U8.
absl::StatusOr<FileRange> ExtractPlane(TensorMap& tensors, const std::string& name, Dtype dtype,
                                       const Shape& shape) {
  auto node = tensors.extract(name);
  if (!node) return MakeError("the precomputed tensor %s is missing", Quote(name));
  const FileRange& tensor = node.mapped();
  const bool is_untyped = tensor.dtype == "U8" && GetDtypeInfo(dtype).bytes == 1;
  if ((is_untyped || tensor.dtype == GetStoredDtypeName(dtype)) && tensor.shape == shape) {
    return std::move(node.mapped());
  }
  return MakeError(
      "the precomputed tensor %s must be %s of shape %s, got %s of shape %s; compute it for the "
      "plan that --dry-run --json prints with the same flags",
      Quote(name), GetStoredDtypeName(dtype), FormatShape(shape), tensor.dtype,
      FormatShape(tensor.shape));
}

absl::StatusOr<Weight> ExtractPlanes(TensorMap& tensors, const WeightPlan& plan) {
  const Layout& layout = *plan.layout;
  const Format& format = layout.format();
  Weight weight{.name = plan.name, .shape = plan.shape, .layout = layout};
  const Dtype code_dtype = format.element == Dtype::kE4m3 ? Dtype::kE4m3 : Dtype::kU8;
  NC_ASSIGN_OR_RETURN(weight.data,
                      ExtractPlane(tensors, plan.name + ".codes", code_dtype, layout.code_shape()));
  NC_ASSIGN_OR_RETURN(weight.scales, ExtractPlane(tensors, plan.name + ".scales", format.scale,
                                                  layout.scale_shape()));
  if (format.has_global_scale()) {
    NC_ASSIGN_OR_RETURN(weight.global_scale,
                        ExtractPlane(tensors, plan.name + ".global_scale", Dtype::kF32,
                                     {layout.grid().matrix_count}));
  }
  if (plan.activations == Activations::kStatic) {
    NC_ASSIGN_OR_RETURN(weight.activation_scales.emplace_back(),
                        ExtractPlane(tensors, plan.name + "." + kInputScaleName, Dtype::kF32, {1}));
  }
  return weight;
}

// The global scale and the input scale of a plan. Each is empty unless it is precomputed.
using SharedScales = std::array<std::optional<float>, 2>;

absl::StatusOr<SharedScales> ReadSharedScales(const WeightPlan& plan) {
  SharedScales scales;
  if (!plan.existing_planes) return scales;
  const std::array ranges = {&plan.existing_planes->global_scale,
                             FindInputScale(*plan.existing_planes)};
  for (size_t i = 0; i < ranges.size() && ranges[i] != nullptr; ++i) {
    float& scale = scales[i].emplace();
    NC_RETURN_IF_ERROR(ranges[i]->Read(0, {reinterpret_cast<uint8_t*>(&scale), sizeof(scale)}));
    // A matrix of zeros may have a global scale of 0, but engines divide by the input scale.
    if (std::isfinite(scale) && (scale > 0 || (scale == 0 && i == 0))) continue;
    return MakeError("the precomputed tensor %s must be finite and positive, got %g",
                     Quote(ranges[i]->name), scale);
  }
  return scales;
}

}  // namespace

absl::Status AttachPrecomputedPlanes(const fs::path& directory, std::vector<WeightPlan>& plans) {
  NC_ASSIGN_OR_RETURN(TensorMap tensors, ListPrecomputedTensors(directory));
  std::map<std::string_view, std::pair<const WeightPlan*, SharedScales>> first_by_group;
  for (WeightPlan& plan : plans) {
    if (!plan.reason.empty()) continue;
    if (tensors.contains(plan.name + ".codes") || plan.activations == Activations::kStatic) {
      NC_ASSIGN_OR_RETURN(Weight weight, ExtractPlanes(tensors, plan));
      plan.existing_planes = std::make_shared<Weight>(std::move(weight));
      plan.rule.reset();
    }
    if (!plan.layout->format().has_global_scale()) continue;
    NC_ASSIGN_OR_RETURN(const SharedScales scales, ReadSharedScales(plan));
    const auto& [first, first_scales] =
        first_by_group.try_emplace(plan.scale_group, &plan, scales).first->second;
    if (scales == first_scales) continue;
    return MakeError(
        "engines fuse %s with %s, so both need the same precomputed global_scale and %s",
        Quote(plan.name), Quote(first->name), kInputScaleName);
  }
  if (tensors.empty()) return absl::OkStatus();
  return MakeError(
      "the plan has no use for the precomputed tensor %s; pass the flags for which it was computed",
      Quote(tensors.begin()->first));
}

absl::Status CheckKeptGlobalScales(const std::vector<WeightPlan>& plans) {
  std::map<std::string_view, std::pair<const WeightPlan*, std::array<uint8_t, 4>>> first_by_group;
  for (const WeightPlan& plan : plans) {
    if (!plan.existing_planes || !plan.layout->format().has_global_scale()) continue;
    std::array<uint8_t, 4> scale{};
    NC_RETURN_IF_ERROR(plan.existing_planes->global_scale.Read(0, {scale.data(), scale.size()}));
    const auto& [first, first_scale] =
        first_by_group.try_emplace(plan.scale_group, &plan, scale).first->second;
    if (scale == first_scale) continue;
    return MakeError(
        "vLLM fuses %s with %s and reads one global scale, but the input's differ; select both "
        "with --include to quantize them again, or pass --allow-unportable",
        Quote(plan.name), Quote(first->name));
  }
  return absl::OkStatus();
}

}  // namespace narrowcast::checkpoint

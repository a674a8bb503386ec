#include "checkpoint/plan/assembly.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

#include "absl/strings/str_cat.h"
#include "checkpoint/conventions.h"
#include "checkpoint/safetensors/file.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"

namespace narrowcast {
namespace checkpoint {
namespace {

absl::Status AssignOffsets(const InputFile& source, const FileMetadata& added_metadata,
                           OutputShard& shard) {
  std::ranges::stable_sort(shard.weight_plans, {},
                           [](const WeightPlan& plan) { return plan.source->data.offset; });
  FileMetadata metadata = source.metadata;
  std::erase_if(metadata, [](const auto& entry) { return entry.first.starts_with("narrowcast."); });
  metadata.insert_range(added_metadata);
  metadata[kVersionKey] = absl::StrCat(kVersion);
  metadata.emplace("format", "pt");  // transformers requires this key.

  std::vector<SafetensorsPlan::Entry> tensors;
  for (const WeightPlan& plan : shard.weight_plans) tensors.append_range(plan.tensors);
  NC_ASSIGN_OR_RETURN(SafetensorsPlan file, SafetensorsPlan::Create(tensors, metadata));
  auto offset = file.offsets.begin();
  for (WeightPlan& plan : shard.weight_plans) {
    plan.offsets.assign(offset, offset + std::ssize(plan.tensors));
    offset += std::ssize(plan.tensors);
  }
  shard.header = std::move(file.header);
  shard.bytes = file.bytes;
  return absl::OkStatus();
}

// Blocks that both cover an entire axis are equivalent.
bool HasSameBlocks(const Layout& layout, const Weight& weight) {
  if (!weight.layout) return weight.error_message.empty() || weight.scales.name.empty();
  const auto clamp_block = [](const Grid& grid) {
    return Block{std::min(grid.block.rows, grid.rows), std::min(grid.block.cols, grid.cols)};
  };
  return clamp_block(layout.grid()) == clamp_block(weight.layout->grid());
}

// A tensor name can make the output ambiguous, as "w_scale" does together with a quantized "w".
absl::Status CheckNameConflicts(const std::vector<WeightPlan>& plans,
                                const FileMetadata& metadata) {
  const auto make_error = [](std::string_view name) {
    return MakeError(
        "the tensor %s conflicts with a quantized weight; rename it, or --exclude that weight",
        Quote(name));
  };
  const auto file = std::make_shared<InputFile>(InputFile{.metadata = metadata});
  TensorMap tensors;
  std::map<std::string_view, const WeightPlan*> names;
  for (const WeightPlan& plan : plans) {
    names.emplace(plan.name, &plan);
    for (const auto& [name, dtype, shape, bytes] : plan.tensors) {
      const FileRange range{name, dtype, shape, file, 0, bytes};
      if (!tensors.emplace(name, range).second) return make_error(name);
    }
  }
  for (const Weight& weight : GroupWeights(std::move(tensors), std::nullopt)) {
    const auto node = names.extract(weight.name);
    if (node && node.mapped()->layout && !HasSameBlocks(*node.mapped()->layout, weight)) {
      return MakeError(
          "the block %s of %s could not be inferred from an output with several blocks; use the "
          "same --block for all weights, or dequantize the input first",
          FormatBlock(node.mapped()->layout->grid().block), Quote(weight.name));
    }
    if (!node || !weight.error_message.empty()) return make_error(weight.data.name);
  }
  return names.empty() ? absl::OkStatus() : make_error(names.begin()->first);
}

// Checks that Checkpoint::Open would accept the output's JSON files.
absl::Status CheckGeneratedFiles(const ConversionPlan& conversion, const WeightMap& index) {
  for (const auto& [name, text] : conversion.generated_files) {
    if (std::ssize(text) > kMaxJsonBytes) {
      return MakeError(
          "the output's %s needs %d bytes, over the limit of %d, so it could not be read back; "
          "convert each shard as a separate file",
          name, text.size(), kMaxJsonBytes);
    }
    if (name != kConfigName && ParseIndex(text).value_or(WeightMap()) != index) {
      return MakeError("the output's %s cannot list a shard name that is not UTF-8; rename it",
                       name);
    }
  }
  return absl::OkStatus();
}

}  // namespace

WeightPlan MakeDensePlan(const Weight& weight, Dtype dtype, std::string reason) {
  WeightPlan plan{.source = &weight,
                  .name = weight.name,
                  .shape = weight.dense_shape(),
                  .transposes = weight.transposed,
                  .reason = std::move(reason)};
  if (weight.layout) plan.dtype = dtype;
  plan.tensors = {
      {plan.name, plan.dtype ? GetStoredDtypeName(dtype) : weight.data.dtype, plan.shape,
       plan.dtype ? weight.element_count() * GetDtypeInfo(dtype).bytes : weight.data.bytes}};
  return plan;
}

absl::StatusOr<ConversionPlan> AssemblePlan(const Checkpoint& input, std::vector<WeightPlan> plans,
                                            const FileMetadata& metadata,
                                            const Json& config_additions) {
  NC_RETURN_IF_ERROR(input.CheckWeights());
  NC_RETURN_IF_ERROR(CheckNameConflicts(plans, metadata));
  ConversionPlan conversion{.input = input, .notes = input.notes()};
  const bool drops_activation_scales = std::ranges::any_of(plans, [](const WeightPlan& plan) {
    const bool keeps_one = !plan.reason.empty() && plan.activations == Activations::kStatic;
    return std::ssize(plan.source->activation_scales) > keeps_one;
  });
  std::map<const InputFile*, std::vector<WeightPlan>> by_shard;
  for (WeightPlan& plan : plans) by_shard[plan.source->data.file.get()].push_back(std::move(plan));
  WeightMap index;
  int64_t data_bytes = 0;
  for (const auto& source : input.shards()) {
    if (!by_shard.contains(source.get())) continue;  // The shard contained only scales.
    OutputShard& shard = conversion.shards.emplace_back(
        OutputShard{source->name, std::move(by_shard[source.get()])});
    NC_RETURN_IF_ERROR(AssignOffsets(*source, metadata, shard));
    data_bytes += shard.bytes - std::ssize(shard.header);
    for (const WeightPlan& plan : shard.weight_plans) {
      for (const auto& tensor : plan.tensors) index[tensor.name] = shard.name;
    }
  }
  if (drops_activation_scales) {
    conversion.notes.emplace_back(
        "The input's activation scales are dropped, because they apply only to its quantization.");
  }
  if (!input.is_directory()) return conversion;

  auto& files = conversion.generated_files;
  if (const std::string& name = input.index_name(); !name.empty() || input.shards().size() > 1) {
    files[name.empty() ? kIndexName : name] = FormatIndex(index, data_bytes);
  }
  if (input.config()) files[kConfigName] = FormatConfig(*input.config(), &config_additions);
  NC_RETURN_IF_ERROR(CheckGeneratedFiles(conversion, index));
  NC_RETURN_IF_ERROR(PlanOtherFiles(conversion));
  return conversion;
}

}  // namespace checkpoint

int64_t WeightPlan::element_count() const { return CountElements(shape, name).value_or(0); }

int64_t WeightPlan::input_bytes() const {
  if (!merged_experts.empty()) {
    return std::ranges::fold_left(std::views::transform(merged_experts, &Weight::stored_bytes),
                                  int64_t{0}, std::plus());
  }
  return source->stored_bytes() /
         (element_count() == 0 ? 1 : source->element_count() / element_count());
}

int64_t WeightPlan::output_bytes() const {
  int64_t bytes = 0;
  for (const auto& tensor : tensors) bytes += tensor.bytes;
  return bytes;
}

std::map<std::filesystem::path, const InputFile*> ConversionPlan::ListSourceFiles() const {
  std::map<std::filesystem::path, const InputFile*> files;
  const auto add_file = [&](const std::shared_ptr<const InputFile>& file) {
    if (file) files.try_emplace(file->path, file.get());
  };
  std::ranges::for_each(input.shards(), add_file);
  for (const OutputShard& shard : shards) {
    for (const WeightPlan& plan : shard.weight_plans) {
      if (!plan.existing_planes) continue;
      const Weight& weight = *plan.existing_planes;
      for (auto* range : {&weight.data, &weight.scales, &weight.global_scale})
        add_file(range->file);
      for (const FileRange& range : weight.activation_scales) add_file(range.file);
    }
  }
  return files;
}

bool ConversionPlan::converts_any() const {
  return std::ranges::any_of(shards, [](const OutputShard& shard) {
    return std::ranges::any_of(shard.weight_plans,
                               [](const WeightPlan& plan) { return plan.reason.empty(); });
  });
}

int64_t ConversionPlan::output_bytes() const {
  int64_t bytes = 0;
  for (const OutputShard& shard : shards) bytes += shard.bytes;
  for (const auto& [name, text] : generated_files) bytes += std::ssize(text);
  for (const FileRange& file : copied_files) bytes += file.bytes;
  return bytes;
}

absl::StatusOr<ConversionPlan> PlanDequantization(const Checkpoint& input,
                                                  std::optional<Dtype> dtype,
                                                  const std::filesystem::path& architectures) {
  NC_ASSIGN_OR_RETURN(const auto architecture,
                      checkpoint::Architecture::Load(input, architectures));
  if (!dtype && input.config()) dtype = input.config()->dtype;
  std::vector<WeightPlan> plans;
  for (const Weight& weight : input.weights()) {
    plans.push_back(checkpoint::MakeDensePlan(weight, dtype.value_or(Dtype::kBf16),
                                              weight.layout ? "" : "not quantized"));
  }
  checkpoint::MergeExperts(architecture, plans);
  return checkpoint::AssemblePlan(input, std::move(plans), {}, checkpoint::Json::object());
}

}  // namespace narrowcast

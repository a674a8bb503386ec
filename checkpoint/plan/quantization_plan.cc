// Turns the variant that the planner selects into the plan of each weight.
#include <algorithm>
#include <set>
#include <utility>

#include "checkpoint/conventions.h"
#include "checkpoint/plan/assembly.h"
#include "checkpoint/plan/precomputed.h"
#include "checkpoint/plan/quantization_config.h"
#include "checkpoint/plan/variant_search.h"
#include "checkpoint/safetensors/file.h"
#include "checkpoint/tensor_name.h"
#include "narrowcast/conversion.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"

namespace narrowcast {
namespace checkpoint {
namespace {

absl::StatusOr<FormatChoice> ParseRequestedFormat(const QuantizationOptions& options) {
  NC_ASSIGN_OR_RETURN(FormatChoice choice, ParseFormatChoice(options.format, "--format"));
  if (choice.rule && options.rule && choice.rule != options.rule) {
    return MakeError("--format %s contradicts --rule %s; pass only one rule", options.format,
                     ToString(*options.rule));
  }
  if (options.rule) choice.rule = options.rule;
  return choice;
}

std::optional<Rule> SelectRule(const Format& format, const FormatChoice& choice) {
  return choice.rule && format.supports_rule(*choice.rule) ? choice.rule : GetDefaultRule(format);
}

const Convention& SelectConvention(const Request& request, Method method,
                                   const Candidate& candidate, const Decision& decision) {
  if (method == Method::kGptOss || (decision.is_kept && candidate.weight->transposed)) {
    return GetGptOssConvention();
  }
  const Format& format = *decision.scheme.format;
  return method == Method::kCompressedTensors && request.input->is_directory()
             ? GetCompressedTensorsConvention(format)
             : GetConvention(format);
}

absl::Status AddQuantizedPlans(const Request& request, Method method, const Candidate& candidate,
                               const Decision& decision, std::vector<WeightPlan>& plans) {
  const Weight& weight = *candidate.weight;
  const Scheme& scheme = decision.scheme;
  const Convention& convention = SelectConvention(request, method, candidate, decision);
  const bool splits = decision.storage == Storage::kSplit;
  WeightPlan common{
      .source = &weight,
      .shape = splits ? *candidate.split_shape : candidate.shape,
      .transposes = weight.transposed != (splits ? candidate.is_transposed : convention.transposed),
      .stores_reciprocal = convention.stores_reciprocal,
      .activations = scheme.activations,
      .fused_group = candidate.fused_group,
      .reason = decision.reason};
  if (convention.transposed) std::swap(common.shape.end()[-2], common.shape.back());
  NC_ASSIGN_OR_RETURN(common.layout,
                      Layout::Create(scheme.format->name, common.shape, scheme.block()));
  if (decision.is_kept) {
    common.existing_planes = std::make_shared<Weight>(weight);
  } else {
    common.rule = SelectRule(*scheme.format, request.GetChoice(candidate));
    // Under compressed-tensors, transformers casts the scales to the dtype of the model.
    common.has_bf16_scales =
        scheme.format->scale == Dtype::kF32 && &convention != &GetConvention(*scheme.format);
  }
  for (int64_t expert = 0; expert < (splits ? weight.shape[0] : 1); ++expert) {
    int64_t first_row = 0;
    for (const std::string& name : splits
                                       ? request.architecture->ListExpertNames(weight.name, expert)
                                       : std::vector{weight.name}) {
      WeightPlan& plan = plans.emplace_back(common);
      plan.name = name;
      plan.first_matrix = expert;
      plan.first_row = std::exchange(first_row, first_row + plan.shape[0]);
      plan.scale_group = plan.shape.size() == 2 ? request.architecture->GetScaleGroup(name) : name;
      plan.tensors = ListStoredTensors(convention, name, *plan.layout);
      if (scheme.activations != Activations::kStatic) continue;
      plan.tensors.push_back(
          {TensorName(name).module() + "." + kInputScaleName, "F32", Shape{1}, sizeof(float)});
    }
  }
  return absl::OkStatus();
}

// A reader takes the block of every 8-bit weight from the metadata, if that names one.
FileMetadata MakeMetadata(const Request& request, const Assignment& assignment) {
  const Format& format = *request.choice.format;
  const Block block = assignment.default_scheme.block();
  bool is_mixed = false;
  std::set<std::string> byte_blocks;
  for (const auto& [scheme, storage, is_kept, reason] : assignment.decisions) {
    if (scheme.format == nullptr) continue;
    if (scheme.format->codes_per_byte() == 1) byte_blocks.insert(FormatBlock(scheme.block()));
    const bool is_replaced = assignment.variant.replaces_nvfp4_experts &&
                             storage != Storage::kLinear && scheme.format->codes_per_byte() == 2;
    is_mixed |= !is_replaced && (scheme.format != &format || scheme.block() != block);
  }
  if (is_mixed) {
    FileMetadata metadata = {{kFormatKey, "mixed"}};
    if (byte_blocks.size() == 1) metadata[kBlockKey] = *byte_blocks.begin();
    return metadata;
  }
  FileMetadata metadata = {{kFormatKey, format.name}, {kBlockKey, FormatBlock(block)}};
  if (!request.options->precomputed.empty()) {
    metadata[kRuleKey] = "precomputed";
  } else if (const auto rule = SelectRule(format, request.choice)) {
    metadata[kRuleKey] = ToString(*rule);
  }
  return metadata;
}

absl::StatusOr<ConversionPlan> CreatePlan(const Request& request) {
  const Checkpoint& input = *request.input;
  std::vector<std::string> notes = request.candidates->notes;
  NC_ASSIGN_OR_RETURN(const Assignment assignment, SelectVariant(request, notes));
  const Dtype dtype = input.config() ? input.config()->dtype.value_or(Dtype::kBf16) : Dtype::kBf16;
  std::vector<WeightPlan> plans;
  for (size_t i = 0; i < assignment.decisions.size(); ++i) {
    const Candidate& candidate = request.candidates->weights[i];
    const Decision& decision = assignment.decisions[i];
    if (decision.scheme.format == nullptr) {
      plans.push_back(MakeDensePlan(*candidate.weight, dtype, decision.reason));
    } else {
      NC_RETURN_IF_ERROR(
          AddQuantizedPlans(request, assignment.variant.method, candidate, decision, plans));
    }
  }
  if (request.is_portable()) NC_RETURN_IF_ERROR(CheckKeptGlobalScales(plans));
  if (!assignment.variant.splits_stacks) MergeExperts(*request.architecture, plans);
  if (!request.options->precomputed.empty()) {
    NC_RETURN_IF_ERROR(AttachPrecomputedPlanes(request.options->precomputed, plans));
  }
  std::vector<int> sizes = FindTensorParallelSizes(input, plans);
  const Json config = MakeConfigAdditions(*request.architecture, assignment, plans);
  NC_ASSIGN_OR_RETURN(
      ConversionPlan conversion,
      AssemblePlan(input, std::move(plans), MakeMetadata(request, assignment), config));
  if (input.config()) {
    conversion.loaders = PredictLoaderSupport(request, assignment);
  } else if (input.is_directory()) {
    notes.emplace_back("The input has no config.json, so no quantization_config is written.");
  }
  conversion.notes.insert_range(conversion.notes.begin(), notes);
  conversion.tensor_parallel_sizes = std::move(sizes);
  return conversion;
}

}  // namespace
}  // namespace checkpoint

absl::Status QuantizationOptions::CheckCompatibility() const {
  using checkpoint::MakeError;
  NC_ASSIGN_OR_RETURN(const FormatChoice choice, checkpoint::ParseRequestedFormat(*this));
  NC_ASSIGN_OR_RETURN(const auto parsed_overrides, checkpoint::ParseOverrides(overrides));
  bool has_nvfp4 = choice.format->has_global_scale(), has_variable_override = false;
  for (const auto& entry : parsed_overrides) {
    has_nvfp4 |= entry.choice.format->has_global_scale();
    has_variable_override |= !entry.choice.format->fixed_block;
  }
  NC_RETURN_IF_ERROR(checkpoint::CheckFormatOptions(
      *choice.format, has_variable_override ? std::nullopt : block, choice.rule));
  if (quantizes_activations && !has_nvfp4) {
    return MakeError("--activations applies only to nvfp4, got --format %s", format);
  }
  for (const std::string& target : targets) {
    if (!std::ranges::contains(kLoaderNames, target)) {
      return MakeError("--target must be one of %s, got %s", absl::StrJoin(kLoaderNames, ", "),
                       Quote(target));
    }
    if (allow_unportable) return MakeError("--allow-unportable contradicts --target; omit one");
    if (choice.format->has_target()) {
      return MakeError("%s does not read %s; pass --format fp8, or omit --target", target, format);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<ConversionPlan> PlanQuantization(const Checkpoint& input,
                                                const QuantizationOptions& options) {
  using namespace checkpoint;  // NOLINT(google-build-using-namespace)
  NC_RETURN_IF_ERROR(options.CheckCompatibility());
  NC_RETURN_IF_ERROR(input.CheckWeights());
  if (!options.targets.empty() && !input.config()) {
    return MakeError("--target needs a model directory with a config.json, got %s",
                     Quote(input.path().native()));
  }
  NC_ASSIGN_OR_RETURN(const FormatChoice choice, ParseRequestedFormat(options));
  NC_ASSIGN_OR_RETURN(const auto architecture, Architecture::Load(input, options.architectures));
  NC_ASSIGN_OR_RETURN(const auto candidates, CollectCandidates(input, architecture, options));
  return CreatePlan(
      {&input, &architecture, &candidates, &options, choice, options.block, options.targets});
}

}  // namespace narrowcast

#include "checkpoint/plan/quantization_config.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace narrowcast::checkpoint {
namespace {

const char* GetCompressionFormat(const Format& format) {
  if (format.has_global_scale()) return "nvfp4-pack-quantized";
  if (format.codes_per_byte() == 2) return "mxfp4-pack-quantized";
  return format.fixed_block ? "mxfp8-quantized" : "float-quantized";
}

Json MakeConfigGroup(const Scheme& scheme, const std::vector<std::string>& targets) {
  const Format& format = *scheme.format;
  Json weights = {{"num_bits", 8 / format.codes_per_byte()},
                  {"type", "float"},
                  {"symmetric", true},
                  {"dynamic", false}};
  Json activations = weights;
  if (format.fixed_block) {
    const bool is_nvfp4 = format.has_global_scale();
    weights.update({{"strategy", is_nvfp4 ? "tensor_group" : "group"},
                    {"group_size", format.block.cols},
                    {"scale_dtype", is_nvfp4 ? "torch.float8_e4m3fn" : "torch.uint8"}});
    activations = weights;
  } else if (scheme.block_cols == kMaxBlockDimension) {
    weights["strategy"] = scheme.block_rows == 1 ? "channel" : "tensor";
    activations["strategy"] = scheme.block_rows == 1 ? "token" : "tensor";
  } else {
    weights.update(
        {{"strategy", "block"}, {"block_structure", {scheme.block_rows, scheme.block_cols}}});
    activations.update({{"strategy", "group"}, {"group_size", scheme.block_cols}});
  }
  Json group = {
      {"targets", targets}, {"format", GetCompressionFormat(format)}, {"weights", weights}};
  if (scheme.activations != Activations::kNone) {
    // With "local", the block scales are dynamic and the global scale is stored.
    activations["dynamic"] =
        scheme.activations == Activations::kStatic ? Json("local") : Json(true);
    group["input_activations"] = activations;
  }
  return group;
}

Json MakeCompressedTensorsConfig(const Architecture& architecture, const Assignment& assignment,
                                 const std::vector<WeightPlan>& plans) {
  Json groups = Json::object();
  const auto add_group = [&](const Scheme& scheme, const std::vector<std::string>& targets) {
    Json group = MakeConfigGroup(scheme, targets);
    for (const auto& [patch, patched_scheme] : assignment.patches) {
      if (patched_scheme == scheme) group.merge_patch(patch->group);
    }
    const std::string name = absl::StrCat("group_", groups.size());
    groups[name] = std::move(group);
  };
  const auto targets_by_scheme = ListGroupTargets(architecture, assignment, plans);
  // compressed-tensors warns of each target whose layers an earlier target has matched.
  const bool is_class_last = std::ranges::any_of(assignment.decisions, [&](const Decision& entry) {
    return entry.storage == Storage::kLinear && targets_by_scheme.contains(entry.scheme);
  });
  if (!is_class_last) add_group(assignment.default_scheme, {"Linear"});
  for (const auto& [scheme, targets] : targets_by_scheme) add_group(scheme, targets);
  if (is_class_last) add_group(assignment.default_scheme, {"Linear"});
  return {{"quant_method", "compressed-tensors"},
          {"format", groups.size() == 1 ? groups["group_0"]["format"] : "mixed-precision"},
          {"quantization_status", "compressed"},
          {"config_groups", groups}};
}

Json MakeQuantizationConfig(const Architecture& architecture, const Assignment& assignment,
                            const std::vector<WeightPlan>& plans) {
  const Method method = assignment.variant.method;
  const Scheme& scheme = assignment.default_scheme;
  DenseModules dense = ListDenseModules(architecture, method, plans);
  for (const auto& [patch, patched_scheme] : assignment.patches) {
    for (const std::string& name : patch->ignore) {
      if (!std::ranges::contains(dense.names, name)) dense.names.push_back(name);
    }
  }
  switch (method) {
    case Method::kFp8:
    case Method::kMxfp8: {
      Json json = {{"quant_method", method == Method::kFp8 ? "fp8" : "mxfp8"},
                   {"fmt", "e4m3"},
                   {"activation_scheme", "dynamic"},
                   {"weight_block_size", {scheme.block_rows, scheme.block_cols}},
                   {"modules_to_not_convert", dense.patterns},
                   {"ignored_layers", dense.names}};
      const auto has_arbitrary_scales = [](const WeightPlan& plan) {
        return plan.layout && plan.layout->format().scale != Dtype::kE8m0;
      };
      if (std::ranges::none_of(plans, has_arbitrary_scales)) json["scale_fmt"] = "ue8m0";
      return json;
    }
    case Method::kCompressedTensors: {
      Json json = MakeCompressedTensorsConfig(architecture, assignment, plans);
      json["ignore"] = dense.names;
      return json;
    }
    case Method::kGptOss:
      return {{"quant_method", "mxfp4"}, {"modules_to_not_convert", dense.names}};
    case Method::kHiFloat:
      break;
  }
  // transformers ignores an unknown quant_method and loads random weights, but rejects an absent
  // one.
  return {{"narrowcast_format", scheme.format->name}, {"modules_to_not_convert", dense.names}};
}

}  // namespace

Json MakeConfigAdditions(const Architecture& architecture, const Assignment& assignment,
                         const std::vector<WeightPlan>& plans) {
  Json additions = {
      {"quantization_config", MakeQuantizationConfig(architecture, assignment, plans)}};
  for (const auto& [patch, scheme] : assignment.patches) {
    additions["quantization_config"].merge_patch(patch->config);
    additions.merge_patch(patch->model_config);
  }
  return additions;
}

}  // namespace narrowcast::checkpoint

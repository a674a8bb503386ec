#include "narrowcast/plan.h"

#include <cmath>
#include <functional>
#include <string>

#include "absl/strings/str_join.h"
#include "core/field_checks.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"

namespace narrowcast {
namespace {

std::string JoinMatchingNames(const auto& table, const auto& predicate) {
  std::vector<const char*> names;
  for (const auto& row : table) {
    if (std::invoke(predicate, row)) names.push_back(row.name);
  }
  return absl::StrJoin(names, ", ");
}

absl::Status CheckOption(bool is_set, std::string_view option, const Format& format,
                         bool (Format::*is_supported)() const) {
  if (!is_set || (format.*is_supported)()) return absl::OkStatus();
  return MakeError("%s does not apply to %s; it applies only to %s", option, format.name,
                   JoinMatchingNames(kFormats, is_supported));
}

absl::Status CheckTarget(float target) {
  if (target >= 1 && target <= 32768) {
    const int exponent = std::ilogb(target);
    const int mantissa_bits = exponent < 4 ? 3 : exponent < 8 ? 2 : 1;
    const float significand = std::ldexp(target, mantissa_bits - exponent);
    if (significand == std::floor(significand)) return absl::OkStatus();
  }
  return MakeError("target must be a HiFloat8 value from 1 to 32768, such as 15 or 224; got %.9g",
                   target);
}

}  // namespace

absl::StatusOr<QuantizePlan> PlanQuantize(const TensorSpec& input, std::string_view format_name,
                                          const QuantizeSettings& settings) {
  NC_RETURN_IF_ERROR(CheckDenseDtype(input.dtype(), "input"));
  NC_ASSIGN_OR_RETURN(Layout layout, Layout::Create(format_name, input.shape(), settings.block));
  const Format& format = layout.format();
  if (settings.rule == Rule::kCalibrated) {
    NC_RETURN_IF_ERROR(CheckOption(true, "rule calibrated", format, &Format::supports_calibration));
    return MakeError(
        "rule calibrated needs a hessian; pass one to Quantize, or calibrate a model with "
        "`narrowcast-torch quantize`");
  }
  NC_RETURN_IF_ERROR(CheckOption(settings.rule.has_value(), "rule", format, &Format::has_rule));
  NC_RETURN_IF_ERROR(
      CheckOption(settings.target.has_value(), "target", format, &Format::has_target));
  NC_RETURN_IF_ERROR(CheckOption(settings.has_input_global_scales, "global_scale", format,
                                 &Format::has_global_scale));
  if (settings.rule && !format.supports_rule(*settings.rule)) {
    return MakeError("rule %s does not apply to %s, which takes %s", ToString(*settings.rule),
                     format.name, absl::StrJoin(ListRuleNames(format), ", "));
  }
  if (settings.target) NC_RETURN_IF_ERROR(CheckTarget(*settings.target));
  if (settings.has_input_scales && settings.scales_only) {
    return MakeError("scales_only and scales are mutually exclusive; omit one of them");
  }
  if (settings.has_input_scales && format.has_global_scale() && !settings.has_input_global_scales &&
      layout.grid().matrix_count > 0) {
    return MakeError("scales for %s need the global_scale that they were computed with",
                     format.name);
  }
  NC_RETURN_IF_ERROR(CheckChunkOrigin(settings.origin, layout.grid()));
  return QuantizePlan{input.dtype(),
                      std::move(layout),
                      settings.rule.value_or(format.default_rule()),
                      settings.target.value_or(format.target),
                      settings.scales_only,
                      settings.has_input_scales,
                      settings.has_input_global_scales,
                      settings.origin};
}

absl::StatusOr<DequantizePlan> PlanDequantize(const Layout& layout, Dtype output,
                                              const ChunkOrigin& origin) {
  NC_RETURN_IF_ERROR(CheckDenseDtype(output, "dtype"));
  NC_RETURN_IF_ERROR(CheckChunkOrigin(origin, layout.grid()));
  NC_ASSIGN_OR_RETURN(TensorSpec spec, TensorSpec::Create(output, layout.shape(), "output"));
  return DequantizePlan{layout, std::move(spec), origin};
}

absl::StatusOr<CastPlan> PlanCast(const TensorSpec& input, Dtype target,
                                  const CastSettings& settings) {
  const int bytes = GetDtypeInfo(input.dtype()).bytes;
  if (settings.bitcast && GetDtypeInfo(target).bytes != bytes) {
    return MakeError(
        "bitcast needs dtypes of equal size, got %s and %s; %s can be bitcast to %s",
        ToString(input.dtype()), ToString(target), ToString(input.dtype()),
        JoinMatchingNames(kDtypes, [&](const DtypeInfo& info) { return info.bytes == bytes; }));
  }
  if (settings.bitcast && settings.overflow != Overflow::kDefault) {
    return MakeError("overflow does not apply to a bitcast, which copies the bytes unchanged");
  }
  if (settings.overflow == Overflow::kWrap &&
      !(GetDtypeInfo(input.dtype()).is_integer() && GetDtypeInfo(target).is_integer())) {
    return MakeError(
        "overflow=wrap applies only from one integer dtype to another, got %s to %s; use "
        "overflow=saturate or overflow=nonfinite",
        ToString(input.dtype()), ToString(target));
  }
  NC_RETURN_IF_ERROR(
      CheckChunkOrigin({settings.origin.first_index}, {1, 1, input.elements(), {1, 1}}));
  NC_ASSIGN_OR_RETURN(TensorSpec output, TensorSpec::Create(target, input.shape(), "output"));
  return CastPlan{input, std::move(output), settings.overflow,
                  settings.bitcast || target == input.dtype(), settings.origin};
}

absl::StatusOr<LinearPlan> PlanLinear(const TensorSpec& activations, const Layout& weights,
                                      const LinearSettings& settings) {
  NC_RETURN_IF_ERROR(weights.CheckBank());
  NC_ASSIGN_OR_RETURN(Shape shape, CheckActivations(activations, weights));
  const Dtype output_dtype = settings.output.value_or(activations.dtype());
  NC_RETURN_IF_ERROR(CheckDenseDtype(output_dtype, "dtype"));
  NC_ASSIGN_OR_RETURN(const std::optional<Dtype> bias, CheckBias(settings.bias, weights, "bias"));
  NC_ASSIGN_OR_RETURN(
      std::vector<int32_t> experts,
      ReadExperts(settings.experts, settings.expert_data, activations, weights, /*min_index=*/0));
  if (settings.experts) shape = settings.experts->shape();
  const int64_t top_k = settings.experts ? shape.back() : 1;
  shape.push_back(weights.grid().rows);
  NC_ASSIGN_OR_RETURN(TensorSpec output, TensorSpec::Create(output_dtype, shape, "output"));
  const int64_t rows = activations.elements() / weights.grid().cols;
  return LinearPlan{activations.dtype(), std::move(output), bias, rows, top_k, std::move(experts)};
}

}  // namespace narrowcast

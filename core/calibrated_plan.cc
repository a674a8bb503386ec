#include "narrowcast/calibrated_plan.h"

#include <utility>

#include "absl/strings/str_format.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"

namespace narrowcast {
namespace {

absl::Status CheckCalibrationSupport(const Format& format) {
  if (format.supports_calibration()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "hessian does not apply to %s; use a format with e2m1 or e4m3 codes", format.name));
}

int64_t GetGroupCols(const Format& format) {
  return format.supports_rule(Rule::kSearch) ? format.block.cols : 1;
}

}  // namespace

absl::StatusOr<HessianPlan> PlanHessian(const TensorSpec& hessian, std::string_view format_name,
                                        std::optional<float> damping) {
  NC_ASSIGN_OR_RETURN(const Format* format, ParseFormat(format_name));
  NC_RETURN_IF_ERROR(CheckCalibrationSupport(*format));
  if (hessian.dtype() != Dtype::kF32) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "hessian must be f32, got %s; Cast converts between dtypes", ToString(hessian.dtype())));
  }
  const Shape& shape = hessian.shape();
  if (shape.empty() || shape.size() > 2 || shape.front() != shape.back() || shape.back() == 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "hessian needs the shape [cols, cols], or [cols] for its diagonal, with cols > 0; got %s",
        FormatShape(shape)));
  }
  const HessianPlan plan{shape.back(), shape.size() == 1, GetGroupCols(*format),
                         damping.value_or(kDefaultDamping)};
  if (plan.cols % plan.group_cols != 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("hessian: %s needs a column count that is a multiple of %d, got %d",
                        format->name, plan.group_cols, plan.cols));
  }
  if (plan.damping >= 0x1p-20F && plan.damping <= 1024) return plan;
  return absl::InvalidArgumentError(absl::StrFormat(
      "damping must be from 2^-20 to 1024, such as %g; got %g", kDefaultDamping, plan.damping));
}

absl::StatusOr<CalibratedPlan> PlanCalibratedQuantize(const TensorSpec& input,
                                                      std::string_view format_name,
                                                      const HessianPlan& hessian,
                                                      const QuantizeSettings& settings) {
  if (settings.rule.value_or(Rule::kCalibrated) != Rule::kCalibrated) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "hessian applies only to rule calibrated, got rule %s; omit the rule or the hessian",
        ToString(*settings.rule)));
  }
  if (settings.scales_only) {
    return absl::InvalidArgumentError(
        "scales_only does not apply to rule calibrated, which selects scales and codes together");
  }
  QuantizeSettings base_settings = settings;
  base_settings.rule.reset();
  NC_ASSIGN_OR_RETURN(QuantizePlan base, PlanQuantize(input, format_name, base_settings));
  const Format& format = base.layout.format();
  NC_RETURN_IF_ERROR(CheckCalibrationSupport(format));
  const int64_t cols = base.layout.grid().cols;
  if (cols != hessian.cols) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "hessian needs the shape [%d, %d] or [%d] for an input of shape %s, got %d columns", cols,
        cols, cols, FormatShape(input.shape()), hessian.cols));
  }
  if (GetGroupCols(format) > 1 && GetGroupCols(format) != hessian.group_cols) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "hessian was factored for groups of %d columns, but %s needs %d; upload it for %s",
        hessian.group_cols, format.name, GetGroupCols(format), format.name));
  }
  return CalibratedPlan{std::move(base)};
}

}  // namespace narrowcast

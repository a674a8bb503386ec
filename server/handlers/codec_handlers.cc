// The handlers of Quantize, Dequantize and Cast.
#include <memory>
#include <optional>
#include <utility>

#include "absl/strings/str_format.h"
#include "narrowcast/names.h"
#include "narrowcast/plan.h"
#include "narrowcast/status_macros.h"
#include "narrowcast/wire/messages.h"
#include "server/handlers/handler.h"
#include "server/handlers/hessian_handlers.h"
#include "server/handlers/payload_resolver.h"

namespace narrowcast::server {
namespace {

absl::StatusOr<QuantizeSettings> ReadQuantizeSettings(const v1::QuantizeRequest& request) {
  QuantizeSettings settings{
      .block = wire::ReadBlock(request),
      .scales_only = request.scales_only(),
      .has_input_scales = request.has_scales() || wire::IsSet(request.scales_place()),
      .has_input_global_scales =
          request.has_global_scale() || wire::IsSet(request.global_scale_place()),
      .origin = wire::ReadOrigin(request.origin())};
  if (request.has_target()) settings.target = request.target();
  if (!request.rule().empty()) {
    NC_ASSIGN_OR_RETURN(settings.rule, ParseRule(request.rule()));
  }
  return settings;
}

absl::Status CheckInputScales(const QuantizePlan& plan, const v1::QuantizeRequest& request) {
  if (plan.has_input_scales) {
    NC_RETURN_IF_ERROR(plan.layout.CheckScaleBytes(
        wire::GetPayloadBytes(request.scales(), request.scales_place())));
  }
  if (!plan.has_input_global_scales) return absl::OkStatus();
  return plan.layout.CheckGlobalScaleBytes(
      wire::GetPayloadBytes(request.global_scale(), request.global_scale_place()));
}

// The Hessian of a Quantize call: resident, or an inline diagonal.
struct Calibration {
  HessianPlan plan;
  BankStore::Handle resident;
  InputBuffer diagonal;
};

absl::StatusOr<std::optional<Calibration>> ReadCalibration(const HandlerContext& context,
                                                           const v1::QuantizeRequest& request,
                                                           PayloadResolver& resolver) {
  if (request.has_hessian()) {
    NC_ASSIGN_OR_RETURN(BankStore::Handle resident, FindHessian(context, request.hessian()));
    return Calibration{resident->hessian()->plan(), resident};
  }
  if (!request.has_hessian_diagonal()) return std::optional<Calibration>();
  const v1::Tensor& tensor = request.hessian_diagonal();
  NC_ASSIGN_OR_RETURN(const TensorSpec spec, wire::ReadSpec(tensor, "hessian_diagonal"));
  if (spec.shape().size() != 1) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "hessian_diagonal needs the shape [cols], got %s; upload a matrix with LoadHessian",
        FormatShape(spec.shape())));
  }
  NC_ASSIGN_OR_RETURN(const HessianPlan plan, PlanHessian(spec, request.format()));
  NC_ASSIGN_OR_RETURN(InputBuffer diagonal,
                      resolver.AddInput(tensor, "hessian_diagonal.data_place"));
  return Calibration{plan, nullptr, std::move(diagonal)};
}

absl::StatusOr<QuantizePlan> PlanRequest(const v1::QuantizeRequest& request,
                                         const TensorSpec& input,
                                         const std::optional<Calibration>& calibration) {
  NC_ASSIGN_OR_RETURN(const QuantizeSettings settings, ReadQuantizeSettings(request));
  if (!calibration) return PlanQuantize(input, request.format(), settings);
  NC_ASSIGN_OR_RETURN(CalibratedPlan plan,
                      PlanCalibratedQuantize(input, request.format(), calibration->plan, settings));
  return std::move(plan.base);
}

absl::Status RunSolver(Solver& solver, const CalibratedPlan& plan, const Calibration& calibration,
                       const uint8_t* input, const MutablePlanes& output,
                       v1::QuantizeResponse& response) {
  std::unique_ptr<const FactoredHessian> diagonal;
  if (!calibration.resident) {
    NC_ASSIGN_OR_RETURN(HessianBuffer buffer, HessianBuffer::Allocate(calibration.plan));
    calibration.diagonal.CopyTo(buffer.data());
    NC_ASSIGN_OR_RETURN(diagonal, solver.Factor(std::move(buffer)));
  }
  const FactoredHessian& hessian = diagonal ? *diagonal : *calibration.resident->hessian();
  response.set_hessian_fallback(ToString(hessian.fallback()));
  return solver.Quantize(plan, hessian, input, output);
}

absl::StatusOr<WorkItem> ValidateQuantize(const HandlerContext& context,
                                          v1::QuantizeRequest& request,
                                          v1::QuantizeResponse& response) {
  NC_ASSIGN_OR_RETURN(const TensorSpec spec, wire::ReadSpec(request.input(), "input"));
  PayloadResolver resolver(context);
  NC_ASSIGN_OR_RETURN(const std::optional<Calibration> calibration,
                      ReadCalibration(context, request, resolver));
  NC_ASSIGN_OR_RETURN(const QuantizePlan plan, PlanRequest(request, spec, calibration));
  NC_RETURN_IF_ERROR(CheckInputScales(plan, request));
  NC_RETURN_IF_ERROR(CheckElementCount(context.options, spec.elements(), "input"));
  const Layout& layout = plan.layout;

  NC_ASSIGN_OR_RETURN(InputBuffer input, resolver.AddInput(request.input(), "input.data_place"));
  NC_ASSIGN_OR_RETURN(const InputBuffer input_scales,
                      resolver.AddInput(request.scales(), request.scales_place(), "scales_place"));
  NC_ASSIGN_OR_RETURN(const InputBuffer input_global_scales,
                      resolver.AddInput(request.global_scale(), request.global_scale_place(),
                                        "global_scale_place"));
  NC_ASSIGN_OR_RETURN(OutputBuffer codes,
                      resolver.AddOutput(plan.scales_only ? 0 : layout.code_bytes(),
                                         request.output_data_place(), "output_data_place"));
  NC_ASSIGN_OR_RETURN(OutputBuffer scales,
                      resolver.AddOutput(layout.scale_bytes(), request.output_scales_place(),
                                         "output_scales_place"));
  NC_ASSIGN_OR_RETURN(
      OutputBuffer global_scales,
      resolver.AddOutput(layout.global_scale_bytes(), request.output_global_scale_place(),
                         "output_global_scale_place"));

  WorkItem item = resolver.MakeWorkItem();
  if (calibration) {
    item.reserved_bytes += context.solver.GetWorkspaceBytes({plan});
    if (!calibration->resident) {
      item.reserved_bytes += context.solver.GetHessianBytes(calibration->plan);
    }
  }
  // The solver's time per element grows with the column count, so its task is never tiny.
  item.task = MakeWorkerTask(
      calibration ? INT64_MAX
                  : spec.elements() + layout.scale_bytes() + layout.global_scale_bytes(),
      [=, &context, &response]() mutable -> absl::Status {
        input_scales.CopyTo(scales.data());
        input_global_scales.CopyTo(global_scales.data());
        const MutablePlanes planes{codes.data(), scales.data(), global_scales.data()};
        NC_RETURN_IF_ERROR(calibration ? RunSolver(context.solver, {plan}, *calibration,
                                                   input.data(), planes, response)
                                       : context.backend.Quantize(plan, input.data(), planes));
        v1::QuantizedTensor* output = response.mutable_output();
        wire::WriteLayout(plan.layout, output);
        output->set_data(codes.payload());
        output->set_scales(scales.payload());
        output->set_global_scale(global_scales.payload());
        return absl::OkStatus();
      });
  return item;
}

absl::StatusOr<WorkItem> ValidateDequantize(const HandlerContext& context,
                                            v1::DequantizeRequest& request,
                                            v1::DequantizeResponse& response) {
  NC_ASSIGN_OR_RETURN(const Layout layout, wire::ReadCheckedLayout(request.input()));
  NC_ASSIGN_OR_RETURN(const Dtype dtype,
                      request.dtype().empty() ? Dtype::kF32 : ParseDtype(request.dtype()));
  NC_ASSIGN_OR_RETURN(const DequantizePlan plan,
                      PlanDequantize(layout, dtype, wire::ReadOrigin(request.origin())));
  NC_RETURN_IF_ERROR(CheckElementCount(context.options, plan.output.elements(), "input"));
  PayloadResolver resolver(context);
  NC_ASSIGN_OR_RETURN(InputPlanes input, resolver.AddInput(request.input()));
  NC_ASSIGN_OR_RETURN(OutputBuffer output,
                      resolver.AddOutput(plan.output.bytes(), request.output_place()));

  WorkItem item = resolver.MakeWorkItem();
  item.task =
      MakeWorkerTask(layout.bytes() + plan.output.elements(), [=, &context, &response]() mutable {
        return context.backend.Dequantize(
            plan, input.planes(), output.AttachToTensor(plan.output, response.mutable_output()));
      });
  return item;
}

absl::StatusOr<WorkItem> ValidateCast(const HandlerContext& context, v1::CastRequest& request,
                                      v1::CastResponse& response) {
  NC_ASSIGN_OR_RETURN(const TensorSpec spec, wire::ReadSpec(request.input(), "input"));
  NC_ASSIGN_OR_RETURN(const Dtype dtype, ParseDtype(request.dtype()));
  CastSettings settings{.bitcast = request.bitcast(), .origin = wire::ReadOrigin(request.origin())};
  if (!request.overflow().empty()) {
    NC_ASSIGN_OR_RETURN(settings.overflow, ParseOverflow(request.overflow()));
  }
  NC_ASSIGN_OR_RETURN(const CastPlan plan, PlanCast(spec, dtype, settings));
  NC_RETURN_IF_ERROR(CheckElementCount(context.options, spec.elements(), "input"));
  PayloadResolver resolver(context);
  NC_ASSIGN_OR_RETURN(InputBuffer input, resolver.AddInput(request.input(), "input.data_place"));
  NC_ASSIGN_OR_RETURN(OutputBuffer output,
                      resolver.AddOutput(plan.output.bytes(), request.output_place()));

  WorkItem item = resolver.MakeWorkItem();
  item.task = MakeWorkerTask(spec.elements(), [=, &context, &response]() mutable {
    return context.backend.Cast(plan, input.data(),
                                output.AttachToTensor(plan.output, response.mutable_output()));
  });
  return item;
}

}  // namespace

std::unique_ptr<Handler> MakeQuantizeHandler(const HandlerContext& context) {
  return MakeUnaryHandler(context, ValidateQuantize);
}

std::unique_ptr<Handler> MakeDequantizeHandler(const HandlerContext& context) {
  return MakeUnaryHandler(context, ValidateDequantize);
}

std::unique_ptr<Handler> MakeCastHandler(const HandlerContext& context) {
  return MakeUnaryHandler(context, ValidateCast);
}

}  // namespace narrowcast::server

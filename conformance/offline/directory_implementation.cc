#include "directory_implementation.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "narrowcast/conformance/test_data.h"
#include "narrowcast/names.h"
#include "narrowcast/reference.h"
#include "narrowcast/reference/calibrated.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::conformance {
namespace {

Shape GetStackShape(const Layout& layout) {
  const Shape& shape = layout.shape();
  return {shape.begin(), shape.size() > 2 ? shape.end() - 2 : shape.begin()};
}

Json DescribeLayout(const Layout& layout) {
  return {{"format", layout.format().name},
          {"shape", layout.shape()},
          {"block", {layout.grid().block.rows, layout.grid().block.cols}}};
}

struct CallBuilder : RecordedCall {
  CallBuilder(int64_t index, const char* name) : call_index(index) { entry["call"] = name; }

  void AddInput(const std::string& role, Dtype dtype, const Shape& shape, const uint8_t* data) {
    inputs.push_back(AddEntry("inputs", role, dtype, shape, data));
  }

  void AddExperts(const std::vector<int32_t>& experts, const Shape& shape) {
    AddInput("experts", Dtype::kI32, shape, reinterpret_cast<const uint8_t*>(experts.data()));
  }

  void AddProjection(const std::string& name, const reference::Projection& projection,
                     std::optional<Dtype> bias) {
    if (projection.layout == nullptr) return;
    entry[name] = DescribeLayout(*projection.layout);
    AddPlanes(*projection.layout, projection.planes, name + ".");
    const Shape& shape = projection.layout->shape();
    if (bias) AddInput(name + ".bias", *bias, {shape.begin(), shape.end() - 1}, projection.bias);
  }

  void AddInput(const Layout& layout, const Planes& planes) {
    entry.update(DescribeLayout(layout));
    AddPlanes(layout, planes, "");
  }

  void AddPlanes(const Layout& layout, const Planes& planes, const std::string& prefix) {
    AddInput(prefix + "data", Dtype::kU8, layout.code_shape(), planes.codes);
    AddInput(prefix + "scales", layout.format().scale, layout.scale_shape(), planes.scales);
    if (!layout.format().has_global_scale()) return;
    AddInput(prefix + "global_scale", Dtype::kF32, GetStackShape(layout), planes.global_scales);
  }

  void AddOutput(const char* role, Dtype dtype, const Shape& shape, uint8_t* data) {
    outputs.push_back(AddEntry("outputs", role, dtype, shape, data));
    buffers.push_back(data);
  }

  void AddOutput(const TensorSpec& spec, uint8_t* data) {
    entry["dtype"] = ToString(spec.dtype());
    AddOutput("output", spec.dtype(), spec.shape(), data);
  }

  void AddPlane(bool is_input, const char* role, Dtype dtype, const Shape& shape, uint8_t* data) {
    is_input ? AddInput(role, dtype, shape, data) : AddOutput(role, dtype, shape, data);
  }

  StoredTensor AddEntry(const char* section, const std::string& role, Dtype dtype,
                        const Shape& shape, const uint8_t* data) {
    const std::string name = absl::StrCat(call_index, ".", role);
    entry[section][role] = name;
    const size_t bytes = TensorSpec::Create(dtype, shape, role)->bytes();
    // One-byte dtypes are stored as U8, which every safetensors reader supports.
    const Dtype stored_dtype = GetDtypeInfo(dtype).bytes == 1 ? Dtype::kU8 : dtype;
    return {name, GetStoredDtypeName(stored_dtype), shape, {data, bytes}};
  }

  int64_t call_index;
};

// Rounds each f64 sum once to the dtype of `spec`.
absl::Status StoreSums(absl::Span<const reference::Sum> sums, const TensorSpec& spec,
                       uint8_t* output) {
  Tensor exact = Tensor::MakeZeros(Dtype::kF64, spec.shape());
  for (int64_t i = 0; i < exact.size(); ++i) reference::Store(sums[i].value, exact.bytes.data(), i);
  NC_ASSIGN_OR_RETURN(const CastPlan cast_plan, PlanCast(exact.spec, spec.dtype()));
  return reference::Cast(cast_plan, exact.bytes.data(), output);
}

CallBuilder DescribeQuantize(int64_t call_index, const QuantizePlan& plan, const uint8_t* input,
                             const MutablePlanes& output) {
  const Layout& layout = plan.layout;
  CallBuilder call(call_index, "quantize");
  call.entry.update(DescribeLayout(layout));
  call.entry["source"] = ToString(plan.input);
  if (layout.format().has_rule()) call.entry["rule"] = ToString(plan.rule);
  if (layout.format().has_target()) call.entry["target"] = plan.target;
  call.AddInput("input", plan.input, layout.shape(), input);
  if (!plan.scales_only) call.AddOutput("data", Dtype::kU8, layout.code_shape(), output.codes);
  call.AddPlane(plan.has_input_scales, "scales", layout.format().scale, layout.scale_shape(),
                output.scales);
  if (layout.format().has_global_scale()) {
    call.AddPlane(plan.has_input_global_scales, "global_scale", Dtype::kF32, GetStackShape(layout),
                  output.global_scales);
  }
  return call;
}

}  // namespace

absl::Status DirectoryImplementation::Quantize(const QuantizePlan& plan, const uint8_t* input,
                                               const MutablePlanes& output) {
  NC_RETURN_IF_ERROR(reference::Quantize(plan, input, output));
  return handler_(DescribeQuantize(call_count_++, plan, input, output));
}

absl::Status DirectoryImplementation::QuantizeCalibrated(const CalibratedPlan& plan,
                                                         const HessianPlan& hessian_plan,
                                                         const uint8_t* hessian,
                                                         const uint8_t* input,
                                                         const MutablePlanes& output) {
  NC_ASSIGN_OR_RETURN(const auto factored, reference::Hessian::Create(hessian_plan, hessian));
  NC_RETURN_IF_ERROR(factored.Quantize(plan, input, output));
  CallBuilder call = DescribeQuantize(call_count_++, plan.base, input, output);
  call.entry["rule"] = ToString(Rule::kCalibrated);
  call.entry["damping"] = hessian_plan.damping;
  call.AddInput("hessian", Dtype::kF32, Shape(hessian_plan.is_diagonal ? 1 : 2, hessian_plan.cols),
                hessian);
  return handler_(call);
}

absl::Status DirectoryImplementation::Dequantize(const DequantizePlan& plan, const Planes& input,
                                                 uint8_t* output) {
  NC_RETURN_IF_ERROR(reference::Dequantize(plan, input, output));
  CallBuilder call(call_count_++, "dequantize");
  call.AddInput(plan.layout, input);
  call.AddOutput(plan.output, output);
  return handler_(call);
}

absl::Status DirectoryImplementation::Cast(const CastPlan& plan, const uint8_t* input,
                                           uint8_t* output) {
  NC_RETURN_IF_ERROR(reference::Cast(plan, input, output));
  const bool bitcast = plan.copy && plan.input.dtype() != plan.output.dtype();
  CallBuilder call(call_count_++, bitcast ? "bitcast" : "cast");
  call.entry["source"] = ToString(plan.input.dtype());
  if (!bitcast) call.entry["overflow"] = ToString(plan.overflow);
  call.AddInput("input", plan.input.dtype(), plan.input.shape(), input);
  call.AddOutput(plan.output, output);
  return handler_(call);
}

absl::StatusOr<LinearFunction> DirectoryImplementation::Load(const Layout& layout,
                                                             const Planes& planes) {
  NC_RETURN_IF_ERROR(reference::ValidateWeights(layout, planes));
  return [this, layout, planes](const LinearPlan& plan, const uint8_t* activations,
                                const uint8_t* bias, uint8_t* output) {
    NC_ASSIGN_OR_RETURN(const auto sums,
                        reference::Linear(plan, layout, planes, activations, bias));
    NC_RETURN_IF_ERROR(StoreSums(sums, plan.output, output));
    const Shape& shape = layout.shape();
    CallBuilder call(call_count_++, "linear");
    call.entry["source"] = ToString(plan.input);
    call.AddInput(layout, planes);
    call.AddInput("activations", plan.input, {plan.rows, shape.back()}, activations);
    if (plan.bias) call.AddInput("bias", *plan.bias, {shape.begin(), shape.end() - 1}, bias);
    if (shape.size() == 3) call.AddExperts(plan.experts, {plan.rows, plan.top_k});
    call.AddOutput(plan.output, output);
    return handler_(call);
  };
}

absl::Status DirectoryImplementation::Mlp(const MlpPlan& plan, const reference::MlpInputs& inputs,
                                          uint8_t* output) {
  NC_ASSIGN_OR_RETURN(const auto sums, reference::Mlp(plan, inputs));
  NC_RETURN_IF_ERROR(StoreSums(sums, plan.output, output));
  CallBuilder call(call_count_++, "mlp");
  const Activation& activation = plan.activation;
  call.entry["source"] = ToString(plan.input);
  call.entry["activation"] = kActivationNames[std::to_underlying(activation.kind)];
  if (activation.kind == ActivationKind::kSilu) {
    call.entry["alpha"] = activation.alpha;
    call.entry["up_offset"] = activation.up_offset;
    if (std::isfinite(activation.limit)) call.entry["limit"] = activation.limit;
  }
  const auto& [gate, up, down] = inputs.projections;
  const bool is_fused = up.layout->grid().rows != down.layout->grid().cols;
  if (is_fused) call.entry["interleaved"] = plan.gate_layout == GateLayout::kInterleaved;
  call.AddProjection("gate", gate, plan.biases.gate);
  call.AddProjection(is_fused ? "gate_up" : "up", up, plan.biases.up);
  call.AddProjection("down", down, plan.biases.down);
  call.AddInput("activations", plan.input, {plan.rows, up.layout->grid().cols}, inputs.activations);
  if (down.layout->shape().size() == 3) call.AddExperts(plan.experts, {plan.rows, plan.top_k});
  if (plan.routing_weights) {
    call.AddInput("routing_weights", *plan.routing_weights, {plan.rows, plan.top_k},
                  inputs.routing_weights);
  }
  call.AddOutput(plan.output, output);
  return handler_(call);
}

}  // namespace narrowcast::conformance

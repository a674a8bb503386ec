#include "narrowcast/conformance/server_implementation.h"

#include <memory>

#include "narrowcast/status_macros.h"

namespace narrowcast::conformance {
namespace {

using absl::MakeSpan;

TensorView MakeView(Dtype dtype, const Shape& shape, const uint8_t* data) {
  return {dtype, shape, MakeSpan(data, TensorSpec::Create(dtype, shape, "input")->bytes())};
}

QuantizedView MakeView(const Layout& layout, const Planes& planes) {
  return {layout.format().name,
          layout.shape(),
          layout.grid().block,
          MakeSpan(planes.codes, layout.code_bytes()),
          MakeSpan(planes.scales, layout.scale_bytes()),
          MakeSpan(planes.global_scales, layout.global_scale_bytes())};
}

Bytes CopyBytes(ByteView bytes) { return {std::from_range, bytes}; }

absl::Status CallLinear(const Client& client, const RemoteBank& bank, const LinearPlan& plan,
                        const uint8_t* activations, const uint8_t* bias, uint8_t* output) {
  const Shape& weights = bank.layout().shape();
  Shape shape = plan.output.shape();
  LinearOptions options;
  if (plan.output.dtype() != plan.input) options.dtype = plan.output.dtype();
  if (plan.bias) options.bias = MakeView(*plan.bias, {weights.begin(), weights.end() - 1}, bias);
  if (weights.size() == 3) {
    shape.pop_back();
    options.experts = {Dtype::kI32, shape, AsBytes(plan.experts)};
  }
  shape.back() = weights.back();
  return client.LinearInto(MakeView(plan.input, shape, activations), bank,
                           MakeSpan(output, plan.output.bytes()), options);
}

absl::Status CallMlp(const Client& client, const RemoteMlp& weights, const MlpPlan& plan,
                     const reference::MlpInputs& inputs, uint8_t* output) {
  const Activation& activation = plan.activation;
  constexpr Activation kDefault;
  MlpOptions options = {.activation = kActivationNames[std::to_underlying(activation.kind)]};
  if (activation.alpha != kDefault.alpha) options.alpha = activation.alpha;
  if (activation.up_offset != kDefault.up_offset) options.up_offset = activation.up_offset;
  if (activation.limit != kDefault.limit) options.limit = activation.limit;
  if (plan.output.dtype() != plan.input) options.dtype = plan.output.dtype();
  const Layout& up = *inputs.projections.up.layout;
  Shape shape = plan.output.shape();
  shape.back() = plan.top_k;
  if (up.shape().size() == 3) options.experts = {Dtype::kI32, shape, AsBytes(plan.experts)};
  if (plan.routing_weights) {
    options.routing_weights = MakeView(*plan.routing_weights, shape, inputs.routing_weights);
  }
  shape.back() = up.grid().cols;
  return client.MlpInto(MakeView(plan.input, shape, inputs.activations), weights,
                        MakeSpan(output, plan.output.bytes()), options);
}

}  // namespace

absl::Status ServerImplementation::TryCall(const std::function<absl::Status()>& call) {
  NC_RETURN_IF_ERROR(connection_error_);
  absl::Status status = call();
  if (absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status)) connection_error_ = status;
  return status;
}

absl::Status ServerImplementation::Quantize(const QuantizePlan& plan, const uint8_t* input,
                                            const MutablePlanes& output) {
  return CallQuantize(plan, input, output, {});
}

absl::Status ServerImplementation::QuantizeCalibrated(const CalibratedPlan& plan,
                                                      const HessianPlan& hessian_plan,
                                                      const uint8_t* hessian, const uint8_t* input,
                                                      const MutablePlanes& output) {
  const int64_t cols = hessian_plan.cols;
  if (hessian_plan.is_diagonal) {
    return CallQuantize(plan.base, input, output,
                        {.hessian_diagonal = MakeView(Dtype::kF32, {cols}, hessian)});
  }
  HessianOptions options;
  if (hessian_plan.damping != kDefaultDamping) options.damping = hessian_plan.damping;
  absl::StatusOr<RemoteHessian> loaded;
  NC_RETURN_IF_ERROR(TryCall([&] {
    loaded = client_.LoadHessian(
        {Dtype::kF32, {cols, cols}, CopyBytes(MakeSpan(hessian, hessian_plan.bytes()))},
        plan.base.layout.format().name, options);
    return loaded.status();
  }));
  const absl::Status status = CallQuantize(plan.base, input, output, {.hessian = *loaded});
  TryCall([&] { return client_.DropHessian(*loaded); }).IgnoreError();
  return status;
}

absl::Status ServerImplementation::CallQuantize(const QuantizePlan& plan, const uint8_t* input,
                                                const MutablePlanes& output,
                                                QuantizeOptions options) {
  const Layout& layout = plan.layout;
  const QuantizedBuffers buffers = {
      MakeSpan(output.codes, plan.scales_only ? 0 : layout.code_bytes()),
      MakeSpan(output.scales, layout.scale_bytes()),
      MakeSpan(output.global_scales, layout.global_scale_bytes())};
  // Options with default values are omitted, which tests the server's defaults.
  options.scales_only = plan.scales_only;
  if (layout.grid().block != layout.format().block) options.block = layout.grid().block;
  if (plan.rule != layout.format().default_rule()) options.rule = plan.rule;
  if (plan.target != layout.format().target) options.target = plan.target;
  const Bytes scales = CopyBytes(buffers.scales);
  const Bytes global_scale = CopyBytes(buffers.global_scale);
  if (plan.has_input_scales) options.scales = scales;
  if (plan.has_input_global_scales) options.global_scale = global_scale;
  return TryCall([&] {
    return client_.QuantizeInto(MakeView(plan.input, layout.shape(), input), layout.format().name,
                                buffers, options);
  });
}

absl::Status ServerImplementation::Dequantize(const DequantizePlan& plan, const Planes& input,
                                              uint8_t* output) {
  return TryCall([&] {
    return client_.DequantizeInto(MakeView(plan.layout, input),
                                  MakeSpan(output, plan.output.bytes()), {plan.output.dtype()});
  });
}

absl::Status ServerImplementation::Cast(const CastPlan& plan, const uint8_t* input,
                                        uint8_t* output) {
  const bool bitcast = plan.copy && plan.input.dtype() != plan.output.dtype();
  return TryCall([&] {
    return client_.CastInto(MakeView(plan.input.dtype(), plan.input.shape(), input),
                            plan.output.dtype(), MakeSpan(output, plan.output.bytes()),
                            {plan.overflow, bitcast});
  });
}

absl::StatusOr<std::shared_ptr<RemoteBank>> ServerImplementation::LoadBank(const Layout& layout,
                                                                           const Planes& planes) {
  const QuantizedView view = MakeView(layout, planes);
  absl::StatusOr<RemoteBank> loaded;
  NC_RETURN_IF_ERROR(TryCall([&] {
    loaded = client_.Load({view.format, view.shape, view.block, CopyBytes(view.data),
                           CopyBytes(view.scales), CopyBytes(view.global_scale)});
    return loaded.status();
  }));
  return std::shared_ptr<RemoteBank>(new RemoteBank(*loaded), [this](RemoteBank* unused_bank) {
    TryCall([&] { return client_.DropBank(unused_bank->id()); }).IgnoreError();
    delete unused_bank;
  });
}

absl::StatusOr<LinearFunction> ServerImplementation::Load(const Layout& layout,
                                                          const Planes& planes) {
  NC_ASSIGN_OR_RETURN(const std::shared_ptr<RemoteBank> bank, LoadBank(layout, planes));
  return [this, bank](const LinearPlan& plan, const uint8_t* activations, const uint8_t* bias,
                      uint8_t* output) {
    return TryCall([&] { return CallLinear(client_, *bank, plan, activations, bias, output); });
  };
}

absl::Status ServerImplementation::Mlp(const MlpPlan& plan, const reference::MlpInputs& inputs,
                                       uint8_t* output) {
  std::vector<std::shared_ptr<RemoteBank>> banks;
  const auto load_projection = [&](const reference::Projection& projection,
                                   std::optional<Dtype> bias_dtype, std::optional<RemoteBank>& bank,
                                   std::optional<MlpBias>& bias) -> absl::Status {
    if (projection.layout == nullptr) return absl::OkStatus();
    NC_ASSIGN_OR_RETURN(banks.emplace_back(), LoadBank(*projection.layout, projection.planes));
    bank = *banks.back();
    const Shape& shape = projection.layout->shape();
    if (bias_dtype) bias = MakeView(*bias_dtype, {shape.begin(), shape.end() - 1}, projection.bias);
    return absl::OkStatus();
  };
  const auto& [gate, up, down] = inputs.projections;
  const bool is_fused = up.layout->grid().rows != down.layout->grid().cols;
  RemoteMlp mlp = {.interleaved = plan.gate_layout == GateLayout::kInterleaved};
  NC_RETURN_IF_ERROR(load_projection(gate, plan.biases.gate, mlp.gate, mlp.gate_bias));
  NC_RETURN_IF_ERROR(load_projection(up, plan.biases.up, is_fused ? mlp.gate_up : mlp.up,
                                     is_fused ? mlp.gate_up_bias : mlp.up_bias));
  NC_RETURN_IF_ERROR(load_projection(down, plan.biases.down, mlp.down, mlp.down_bias));
  return TryCall([&] { return CallMlp(client_, mlp, plan, inputs, output); });
}

}  // namespace narrowcast::conformance

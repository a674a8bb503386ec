#include "narrowcast/mlp_plan.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_join.h"
#include "core/field_checks.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"

namespace narrowcast {
namespace {

absl::StatusOr<Activation> ReadActivation(const MlpSettings& settings, GateLayout gate_layout) {
  Activation activation;
  if (!settings.activation.empty()) {
    const auto* name = std::ranges::find(kActivationNames, settings.activation);
    if (name == kActivationNames.end()) {
      return MakeError("activation must be one of %s; got %s",
                       absl::StrJoin(kActivationNames, ", "), Quote(settings.activation));
    }
    activation.kind = static_cast<ActivationKind>(name - kActivationNames.begin());
  }
  for (const auto& [field, value] : {std::pair("alpha", settings.alpha),
                                     {"up_offset", settings.up_offset},
                                     {"limit", settings.limit}}) {
    if (!value) continue;
    if (activation.kind != ActivationKind::kSilu) {
      return MakeError("%s applies only to the activation silu, got %s", field,
                       settings.activation);
    }
    if (!std::isfinite(*value)) return MakeError("%s must be finite, got %g", field, *value);
  }
  activation.alpha = settings.alpha.value_or(activation.alpha);
  activation.up_offset = settings.up_offset.value_or(activation.up_offset);
  activation.limit = settings.limit.value_or(activation.limit);
  if (activation.limit <= 0) {
    return MakeError("limit must be positive, got %g; omit it for no limit", activation.limit);
  }
  if (gate_layout == GateLayout::kNone && activation.up_offset != 0) {
    return MakeError("up_offset applies only with gate or gate_up, got %g with up alone",
                     activation.up_offset);
  }
  return activation;
}

absl::StatusOr<GateLayout> ReadGateLayout(const MlpLayouts& layouts, bool is_interleaved) {
  if (!layouts.down) return MakeError("down must be set");
  if (layouts.gate_up) {
    if (layouts.gate || layouts.up) {
      return MakeError("gate_up excludes gate and up; set either gate_up, or gate and up");
    }
    return is_interleaved ? GateLayout::kInterleaved : GateLayout::kConcatenated;
  }
  if (!layouts.up) return MakeError("gate_up or up must be set, got neither");
  if (is_interleaved) return MakeError("interleaved applies only to gate_up, which is not set");
  return layouts.gate ? GateLayout::kSeparate : GateLayout::kNone;
}

// Checks that `layout` has `row_factor` rows for each column of `down`, and `cols` columns.
absl::Status CheckProjectionShape(const Layout& layout, std::string_view field, const Layout& down,
                                  int64_t row_factor, int64_t cols) {
  Shape expected = down.shape();
  expected[expected.size() - 2] = row_factor * down.grid().cols;
  expected.back() = cols;
  if (layout.shape() == expected) return absl::OkStatus();
  return MakeError("%s needs the shape %s to match down of shape %s, got %s", field,
                   FormatShape(expected), FormatShape(down.shape()), FormatShape(layout.shape()));
}

absl::StatusOr<std::optional<Dtype>> CheckProjectionBias(const std::optional<TensorSpec>& bias,
                                                         const Layout* layout,
                                                         std::string_view field) {
  if (layout) return CheckBias(bias, *layout, field);
  if (bias) return MakeError("%s is set, but the projection that it belongs to is not", field);
  return std::nullopt;
}

absl::StatusOr<std::optional<Dtype>> CheckRoutingWeights(const MlpSettings& settings) {
  if (!settings.routing_weights) return std::nullopt;
  if (!settings.experts) {
    return MakeError("routing_weights applies only with experts, which is not set");
  }
  NC_RETURN_IF_ERROR(CheckDenseDtype(settings.routing_weights->dtype(), "routing_weights"));
  if (settings.routing_weights->shape() != settings.experts->shape()) {
    return MakeError("routing_weights needs the shape of experts, %s, got %s",
                     FormatShape(settings.experts->shape()),
                     FormatShape(settings.routing_weights->shape()));
  }
  return settings.routing_weights->dtype();
}

}  // namespace

absl::StatusOr<MlpPlan> PlanMlp(const TensorSpec& activations, const MlpLayouts& layouts,
                                const MlpSettings& settings) {
  NC_ASSIGN_OR_RETURN(const GateLayout gate_layout, ReadGateLayout(layouts, settings.interleaved));
  const Layout& up = layouts.gate_up ? *layouts.gate_up : *layouts.up;
  const Layout& down = *layouts.down;
  NC_RETURN_IF_ERROR(up.CheckBank());
  NC_RETURN_IF_ERROR(down.CheckBank());
  const int64_t cols = up.grid().cols;
  NC_RETURN_IF_ERROR(CheckProjectionShape(up, layouts.gate_up ? "gate_up" : "up", down,
                                          layouts.gate_up ? 2 : 1, cols));
  if (layouts.gate) NC_RETURN_IF_ERROR(CheckProjectionShape(*layouts.gate, "gate", down, 1, cols));
  NC_ASSIGN_OR_RETURN(const Activation activation, ReadActivation(settings, gate_layout));
  NC_ASSIGN_OR_RETURN(Shape shape, CheckActivations(activations, up));
  const Dtype output_dtype = settings.output.value_or(activations.dtype());
  NC_RETURN_IF_ERROR(CheckDenseDtype(output_dtype, "dtype"));

  Projections<std::optional<Dtype>> biases;
  NC_ASSIGN_OR_RETURN(const std::optional<Dtype> gate_up_bias,
                      CheckProjectionBias(settings.gate_up_bias, layouts.gate_up, "gate_up_bias"));
  NC_ASSIGN_OR_RETURN(biases.gate,
                      CheckProjectionBias(settings.gate_bias, layouts.gate, "gate_bias"));
  NC_ASSIGN_OR_RETURN(biases.up, CheckProjectionBias(settings.up_bias, layouts.up, "up_bias"));
  NC_ASSIGN_OR_RETURN(biases.down, CheckBias(settings.down_bias, down, "down_bias"));
  if (gate_up_bias) biases.up = gate_up_bias;

  NC_ASSIGN_OR_RETURN(
      std::vector<int32_t> experts,
      ReadExperts(settings.experts, settings.expert_data, activations, down, kSkippedExpert));
  NC_ASSIGN_OR_RETURN(const std::optional<Dtype> routing_weights, CheckRoutingWeights(settings));
  shape.push_back(down.grid().rows);
  NC_ASSIGN_OR_RETURN(TensorSpec output, TensorSpec::Create(output_dtype, shape, "output"));
  return MlpPlan{.input = activations.dtype(),
                 .output = std::move(output),
                 .gate_layout = gate_layout,
                 .activation = activation,
                 .biases = biases,
                 .routing_weights = routing_weights,
                 .rows = activations.elements() / cols,
                 .top_k = settings.experts ? settings.experts->shape().back() : 1,
                 .experts = std::move(experts)};
}

}  // namespace narrowcast

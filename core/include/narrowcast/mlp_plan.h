// The validated description of an Mlp call: a feed-forward block, dense or mixture-of-experts.
//
//   y[m] = sum over j, in order, of routing_weights[m, j] * down[e](h),   e = experts[m, j]
//   h    = activation(gate[e](x[m]), up[e](x[m]))
//
// Each projection, with its bias, is an f32 sum. `h` is computed in f32 and rounded once to the
// activations' dtype. The routed sum is f32, and is rounded once to the output dtype.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "narrowcast/activation.h"
#include "narrowcast/layout.h"
#include "narrowcast/tensor.h"

namespace narrowcast {

inline constexpr int32_t kSkippedExpert = -1;

// One value for each projection of an Mlp call. `up` describes the fused gate_up matrix if the gate
// layout is kConcatenated or kInterleaved, and `gate` is used only with kSeparate.
template <typename T>
struct Projections {
  T gate{};
  T up{};
  T down{};
};

// The layouts of the banks, or null. One of these is required, with `down`: `gate_up`, `gate` and
// `up`, or `up` alone. All are matrices, or all are stacks with the same number of experts.
struct MlpLayouts {
  const Layout* gate_up = nullptr;
  const Layout* gate = nullptr;
  const Layout* up = nullptr;
  const Layout* down = nullptr;
};

struct MlpSettings {
  std::string_view activation;  // "silu" (also when empty), "gelu", "gelu_tanh" or "relu2".
  // The parameters of "silu"; see Activation.
  std::optional<float> alpha;
  std::optional<float> up_offset;
  std::optional<float> limit;
  bool interleaved = false;     // Whether the rows of `gate_up` alternate between gate and up.
  std::optional<Dtype> output;  // Defaults to the activations' dtype.
  // Each is `[out]`, or `[experts, out]` for a stack, where `out` is the row count of its bank.
  std::optional<TensorSpec> gate_up_bias;
  std::optional<TensorSpec> gate_bias;
  std::optional<TensorSpec> up_bias;
  std::optional<TensorSpec> down_bias;
  // Required for stacks: i32 or i64, of shape `[rows, k]` or the activations' leading axes and k.
  std::optional<TensorSpec> experts;
  const uint8_t* expert_data = nullptr;  // Read once, by PlanMlp.
  // Optional, for stacks: f32, bf16 or f16, with the shape of `experts`. Each defaults to 1.
  std::optional<TensorSpec> routing_weights;
};

struct MlpPlan {
  Dtype input;
  TensorSpec output;  // The activations' leading axes, and the row count of `down`.
  GateLayout gate_layout;
  Activation activation;
  Projections<std::optional<Dtype>> biases;
  std::optional<Dtype> routing_weights;
  int64_t rows;   // The number of activation rows.
  int64_t top_k;  // Experts per activation row; 1 for a dense block.
  // rows * top_k matrix indices or kSkippedExpert; empty for a dense block.
  std::vector<int32_t> experts;
};

// Reports INVALID_ARGUMENT with the field and the violated constraint.
absl::StatusOr<MlpPlan> PlanMlp(const TensorSpec& activations, const MlpLayouts& layouts,
                                const MlpSettings& settings = {});

}  // namespace narrowcast

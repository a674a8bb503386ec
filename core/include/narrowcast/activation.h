// The activation of an Mlp call. It depends only on the standard library, so device code can
// include it.
#pragma once

#include <array>
#include <cstdint>
#include <limits>

namespace narrowcast {

enum class ActivationKind : uint8_t {
  kSilu,      // f(g) = g * sigmoid(alpha * g)
  kGelu,      // f(g) = g * (1 + erf(g / sqrt(2))) / 2
  kGeluTanh,  // f(g) = g * (1 + tanh(sqrt(2 / pi) * (g + 0.044715 * g^3))) / 2
  kRelu2,     // f(g) = max(g, 0)^2
};

// Indexed by ActivationKind.
inline constexpr std::array<const char*, 4> kActivationNames = {"silu", "gelu", "gelu_tanh",
                                                                "relu2"};

// With a gate, h = f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset). Without one,
// h = f(min(up, limit)). A NaN propagates. Only kSilu may change the three defaults.
struct Activation {
  ActivationKind kind = ActivationKind::kSilu;
  float alpha = 1;
  float up_offset = 0;
  float limit = std::numeric_limits<float>::infinity();

  friend constexpr bool operator==(const Activation&, const Activation&) = default;
};

// Where the gate projection is stored.
enum class GateLayout : uint8_t {
  kNone,          // The block has no gate.
  kSeparate,      // In a bank of its own.
  kConcatenated,  // In the first half of the rows of gate_up.
  kInterleaved,   // In the even rows of gate_up.
};

}  // namespace narrowcast

// The activations of Mlp. They use only IEEE additions, multiplications and divisions, so every
// device computes the same bits from the same projections.
#pragma once

#include "narrowcast/activation.h"
#include "narrowcast/codec/bits.h"

namespace narrowcast::codec {

// Returns exp(-|x|) within 2 ulps, or 0 if that is below the normal range.
NC_CODEC float ComputeNegativeExp(float x) {
  constexpr float kMinExponent = -87;
  constexpr float kRoundingBias = 0x1.8p23F;  // Adding it leaves an integer in the low bits.
  const float exponent = -FromBits(Bits(x) & kF32Magnitude);
  const float biased = exponent * 1.44269504F + kRoundingBias;
  const float binade = biased - kRoundingBias;
  // ln(2) is split so that the first product is exact.
  const float r = (exponent - binade * 0.693359375F) + binade * 2.12194440e-4F;
  float series = 1.0F / 5040;
  series = series * r + 1.0F / 720;
  series = series * r + 1.0F / 120;
  series = series * r + 1.0F / 24;
  series = series * r + 1.0F / 6;
  series = series * r + 0.5F;
  const float power = FromBits((Bits(biased) + 127) << 23);
  const float result = (series * (r * r) + r + 1) * power;
  return exponent < kMinExponent ? 0 : result;
}

NC_CODEC float ComputeSigmoid(float x) {
  const float tail = ComputeNegativeExp(x);
  return (x < 0 ? tail : 1) / (1 + tail);
}

// The standard normal distribution function, by formula 7.1.26 of Abramowitz and Stegun.
NC_CODEC float ComputeNormalCdf(float x) {
  const float t = 1 / (1 + FromBits(Bits(x) & kF32Magnitude) * (0.3275911F * 0.70710678F));
  float series = 1.061405429F / 2;
  series = series * t - 1.453152027F / 2;
  series = series * t + 1.421413741F / 2;
  series = series * t - 0.284496736F / 2;
  series = series * t + 0.254829592F / 2;
  const float tail = series * t * ComputeNegativeExp(x * x * 0.5F);
  return x < 0 ? tail : 1 - tail;
}

// Returns f(min(value, limit)), which is the result of a block that has no gate.
template <ActivationKind kKind>
NC_CODEC float Activate(const Activation& activation, float value) {
  if constexpr (kKind == ActivationKind::kSilu) {
    const float clamped = Min(value, activation.limit);
    return clamped * ComputeSigmoid(activation.alpha * clamped);
  } else if constexpr (kKind == ActivationKind::kGelu) {
    return value * ComputeNormalCdf(value);
  } else if constexpr (kKind == ActivationKind::kGeluTanh) {
    // (1 + tanh(z)) / 2 equals sigmoid(2z).
    return value * ComputeSigmoid(value * (value * value * 0.0713548163F + 1.59576912F));
  } else {
    const float positive = Max(value, 0.0F);
    return positive * positive;
  }
}

// Returns the factor that multiplies the activated gate.
NC_CODEC float ClampUpProjection(const Activation& activation, float up) {
  return Min(Max(up, -activation.limit), activation.limit) + activation.up_offset;
}

}  // namespace narrowcast::codec

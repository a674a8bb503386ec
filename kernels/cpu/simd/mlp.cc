// The elementwise phases of Mlp. The compiler vectorises these loops over kernels/codec.
#include <algorithm>
#include <array>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd/mlp.cc"
#include "hwy/foreach_target.h"

#include "kernels/cpu/simd/rows-inl.h"
#include "narrowcast/codec/activation.h"

HWY_BEFORE_NAMESPACE();
namespace narrowcast::cpu::HWY_NAMESPACE {
namespace {

// The number of f32 results that are buffered before they are rounded.
constexpr int64_t kMlpBufferCols = 256;

// Writes f(values[i * kStride]) for each i below `count`.
template <ActivationKind kKind, int kStride>
void ActivateValues(const Activation activation, const float* HWY_RESTRICT values, int64_t count,
                    float* HWY_RESTRICT results) {
  for (int64_t i = 0; i < count; ++i) {
    results[i] = codec::Activate<kKind>(activation, values[i * kStride]);
  }
}

// `up` is null if the block has no gate.
template <int kStride>
void ActivateColumns(const Activation activation, const float* gate, const float* HWY_RESTRICT up,
                     int64_t count, float* HWY_RESTRICT results) {
  using enum ActivationKind;
  static constexpr std::array kFunctions = {
      ActivateValues<kSilu, kStride>, ActivateValues<kGelu, kStride>,
      ActivateValues<kGeluTanh, kStride>, ActivateValues<kRelu2, kStride>};
  static_assert(kFunctions.size() == kActivationNames.size());
  kFunctions[std::to_underlying(activation.kind)](activation, gate, count, results);
  if (up == nullptr) return;
  for (int64_t i = 0; i < count; ++i) {
    results[i] *= codec::ClampUpProjection(activation, up[i * kStride]);
  }
}

void ActivateRow(const Activation& activation, GateLayout gate_layout, const float* sums,
                 int64_t cols, Dtype output_dtype, uint8_t* output) {
  HWY_ALIGN float results[kMlpBufferCols];
  for (int64_t first = 0; first < cols; first += kMlpBufferCols) {
    const int64_t count = std::min(kMlpBufferCols, cols - first);
    if (gate_layout == GateLayout::kInterleaved) {
      ActivateColumns<2>(activation, sums + 2 * first, sums + 2 * first + 1, count, results);
    } else {
      const float* up = gate_layout == GateLayout::kNone ? nullptr : sums + cols + first;
      ActivateColumns<1>(activation, sums + first, up, count, results);
    }
    StoreRounded(results, count, output_dtype, output, first);
  }
}

void SumWeightedTerms(const uint8_t* terms, int64_t term_stride, absl::Span<const float> weights,
                      int64_t cols, Dtype output_dtype, uint8_t* output) {
  HWY_ALIGN float sums[kMlpBufferCols];
  for (int64_t first = 0; first < cols; first += kMlpBufferCols) {
    const int64_t count = std::min(kMlpBufferCols, cols - first);
    std::fill_n(sums, count, 0.0F);
    const uint8_t* term = terms;
    for (const float weight : weights) {
      for (int64_t i = 0; i < count; ++i) sums[i] += weight * codec::LoadAt<float>(term, first + i);
      term += term_stride;
    }
    StoreRounded(sums, count, output_dtype, output, first);
  }
}

}  // namespace

MlpKernels SelectMlp() { return {ActivateRow, SumWeightedTerms}; }

}  // namespace narrowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#include "kernels/solver/leaf_kernels.h"

#include <map>

#include "narrowcast/codec/dispatch.h"
#include "narrowcast/codec/search.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/solver/leaf_kernels.cc"
#include "hwy/foreach_target.h"

#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace narrowcast::solver::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Each lane holds one row. The columns of a row depend on each other, so the kernels interleave
// kVectorCount vectors to hide the latency.
constexpr hn::CappedTag<float, 16> kF32;
constexpr hn::RebindToSigned<decltype(kF32)> kI32;
using F32 = hn::Vec<decltype(kF32)>;
constexpr int64_t kLanes = hn::MaxLanes(kF32);
constexpr int64_t kVectorCount = 3;
constexpr int64_t kPassRows = kVectorCount * kLanes;
static_assert(kRowGroupSize % kPassRows == 0);

using RowValues = float[kRowGroupSize];

// Rounds to the nearest value of kElement with saturation, as codec::EncodeClamped does.
template <Dtype kElement>
HWY_INLINE F32 RoundToElement(F32 value) {
  using T = codec::Traits<kElement>;
  const auto bits = hn::Min(hn::BitCast(kI32, hn::Abs(value)),
                            hn::Set(kI32, codec::MagnitudeBits(codec::kMaxValue<kElement>)));
  const auto binade = hn::Max(hn::And(bits, hn::Set(kI32, codec::kF32Inf)),
                              hn::Set(kI32, codec::MagnitudeBits(codec::Exp2(1 - T::kBias))));
  // One f32 ulp of `bias` equals the element spacing, so the addition does the rounding.
  const F32 bias = hn::BitCast(kF32, hn::Add(binade, hn::Set(kI32, (23 - T::kMantissaBits) << 23)));
  return hn::CopySignToAbs(hn::Sub(hn::Add(hn::BitCast(kF32, bits), bias), bias), value);
}

// Adds the coupled `values` of the columns after `col` to `sums`, for kPassRows rows from `row`.
template <int64_t kCols>
HWY_INLINE void AddCoupledColumns(const Leaf& leaf, const RowValues* values, int64_t col,
                                  int64_t row, F32 (&sums)[kVectorCount]) {
  for (int64_t i = kCols - 1; i > col; --i) {
    const F32 coupling = hn::Set(kF32, leaf.couplings[col][i]);
    for (int64_t v = 0; v < kVectorCount; ++v) {
      sums[v] = hn::MulAdd(hn::Load(kF32, &values[i][row + v * kLanes]), coupling, sums[v]);
    }
  }
}

// Quantizes a leaf under one choice of scales.
template <Dtype kElement, Dtype kScale>
struct alignas(64) LeafPass {
  static constexpr int64_t kCols = GetLeafCols(kElement, kScale);
  static constexpr int64_t kScaleCols = kElement == Dtype::kE2m1 ? 1 : kCols;

  HWY_INLINE void SetScales(const Leaf& leaf, int64_t col, const uint32_t* HWY_RESTRICT raw) {
    for (int64_t row = 0; row < kRowGroupSize; ++row) {
      factors[col][row] = codec::DecodeScale<kScale>(raw[row], leaf.global_scales[row]);
      reciprocals[col][row] = codec::GetScaleReciprocal<kScale>(raw[row], leaf.global_scales[row]);
    }
  }

  // Writes `elements`, `residuals` and `losses`. Errors are multiplied by `error_factors` before
  // they are squared, which keeps the losses in the range of f32.
  HWY_NOINLINE void Run(const Leaf& leaf, const float* error_factors) {
    for (int64_t row = 0; row < kRowGroupSize; row += kPassRows) {
      F32 sums[kVectorCount];
      for (F32& sum : sums) sum = hn::Zero(kF32);
      for (int64_t col = kCols - 1; col >= 0; --col) {
        F32 targets[kVectorCount];
        for (int64_t v = 0; v < kVectorCount; ++v) {
          targets[v] = hn::Add(hn::Load(kF32, &leaf.weights[col][row + v * kLanes]),
                               hn::Load(kF32, &leaf.residuals[col][row + v * kLanes]));
        }
        AddCoupledColumns<kCols>(leaf, residuals, col, row, targets);
        for (int64_t v = 0; v < kVectorCount; ++v) {
          const int64_t i = row + v * kLanes;
          const F32 element = RoundToElement<kElement>(
              hn::Mul(targets[v], hn::Load(kF32, &reciprocals[col % kScaleCols][i])));
          const F32 value = hn::Mul(element, hn::Load(kF32, &factors[col % kScaleCols][i]));
          hn::Store(element, kF32, &elements[col][i]);
          hn::Store(hn::Sub(hn::Load(kF32, &leaf.weights[col][i]), value), kF32,
                    &residuals[col][i]);
          const F32 error = hn::Mul(hn::Sub(targets[v], value), hn::Load(kF32, error_factors + i));
          sums[v] = hn::MulAdd(hn::Mul(error, error), hn::Set(kF32, leaf.pivots[col]), sums[v]);
        }
      }
      for (int64_t v = 0; v < kVectorCount; ++v)
        hn::Store(sums[v], kF32, &losses[row + v * kLanes]);
    }
  }

  RowValues factors[kScaleCols];
  RowValues reciprocals[kScaleCols];
  RowValues elements[kCols];
  RowValues residuals[kCols];
  RowValues losses;
};

// Writes the largest magnitude among the values that would have no loss if they were representable.
template <int64_t kCols>
HWY_INLINE void ComputeTargetAmax(const Leaf& leaf, float* amax) {
  HWY_ALIGN_MAX RowValues residuals[kCols];
  for (int64_t row = 0; row < kRowGroupSize; row += kPassRows) {
    F32 maxima[kVectorCount];
    for (F32& maximum : maxima) maximum = hn::Zero(kF32);
    for (int64_t col = kCols - 1; col >= 0; --col) {
      F32 shifts[kVectorCount];
      for (int64_t v = 0; v < kVectorCount; ++v) {
        shifts[v] = hn::Load(kF32, &leaf.residuals[col][row + v * kLanes]);
      }
      AddCoupledColumns<kCols>(leaf, residuals, col, row, shifts);
      for (int64_t v = 0; v < kVectorCount; ++v) {
        const int64_t i = row + v * kLanes;
        hn::Store(hn::Neg(shifts[v]), kF32, &residuals[col][i]);
        const F32 target = hn::Add(hn::Load(kF32, &leaf.weights[col][i]), shifts[v]);
        maxima[v] = hn::Max(maxima[v], hn::Abs(target));
      }
    }
    for (int64_t v = 0; v < kVectorCount; ++v) hn::Store(maxima[v], kF32, amax + row + v * kLanes);
  }
}

template <Dtype kScale>
void SearchLeafScales(Leaf& leaf) {
  using Range = codec::ScaleCandidates<kScale>;
  // Error feedback can raise a target above the amax, so a larger power of two may be better.
  constexpr int kAbove = Range::kIsPowerOfTwo ? 1 : Range::kAbove;
  constexpr codec::ScaleParams kParams =
      codec::MakeScaleParams({.element = Dtype::kE2m1}, Rule::kRceil, 6);
  constexpr auto kMaxCode =
      static_cast<int32_t>(codec::ChooseScale<kScale>(codec::kF32Max, kParams, 1));

  LeafPass<Dtype::kE2m1, kScale> pass;
  HWY_ALIGN_MAX RowValues amax;
  HWY_ALIGN_MAX RowValues error_factors;
  RowValues min_losses;
  int32_t initial[kRowGroupSize];
  ComputeTargetAmax<Range::kBlockCols>(leaf, amax);
  for (int64_t row = 0; row < kRowGroupSize; ++row) {
    const float global_scale = leaf.global_scales[row];
    initial[row] = leaf.scales[0][row] = codec::ChooseScale<kScale>(
        codec::FromBits(codec::MagnitudeBits(amax[row])), kParams, global_scale);
    error_factors[row] = codec::GetScaleReciprocal<kScale>(initial[row], global_scale);
    min_losses[row] = codec::FromBits(codec::kF32Inf);
  }
  for (int i = 0; i <= Range::kBelow + kAbove; ++i) {
    // The initial scale is evaluated first, so it wins ties. The others follow in ascending order.
    const int step = i == 0 ? 0 : i - Range::kBelow - (i <= Range::kBelow ? 1 : 0);
    uint32_t candidates[kRowGroupSize];
    for (int64_t row = 0; row < kRowGroupSize; ++row) {
      candidates[row] = codec::Clamp(initial[row] + step, Range::kMinCode, kMaxCode);
    }
    pass.SetScales(leaf, 0, candidates);
    pass.Run(leaf, error_factors);
    for (int64_t row = 0; row < kRowGroupSize; ++row) {
      const bool is_better = pass.losses[row] < min_losses[row];
      leaf.scales[0][row] = is_better ? candidates[row] : leaf.scales[0][row];
      min_losses[row] = codec::Min(min_losses[row], pass.losses[row]);
    }
  }
}

template <Dtype kElement, Dtype kScale>
void EncodeLeaf(Leaf& leaf) {
  LeafPass<kElement, kScale> pass;
  for (int64_t col = 0; col < pass.kScaleCols; ++col) pass.SetScales(leaf, col, leaf.scales[col]);
  pass.Run(leaf, pass.reciprocals[0]);
  for (int64_t col = 0; col < pass.kCols; ++col) {
    for (int64_t row = 0; row < kRowGroupSize; ++row) {
      leaf.codes[col][row] = codec::EncodeClamped<kElement>(pass.elements[col][row]);
      leaf.residuals[col][row] = pass.residuals[col][row];
    }
  }
}

LeafKernels SelectLeafKernels(const Format& format) {
  return codec::VisitFormat(
      format, []<Dtype kElement, Dtype kScale>(codec::DtypeTag<kElement>, codec::DtypeTag<kScale>) {
        LeafKernels kernels{};
        if constexpr (kElement == Dtype::kE2m1) kernels.search_scales = SearchLeafScales<kScale>;
        if constexpr (codec::Traits<kElement>::kKind == DtypeKind::kFloat) {
          kernels.encode = EncodeLeaf<kElement, kScale>;
        }
        return kernels;
      });
}

constexpr LevelKernels kLevelKernels = {SelectLeafKernels,
                                        HWY_TARGET < HWY_AVX2    ? &kAvx512MatrixKernels
                                        : HWY_TARGET == HWY_AVX2 ? &kAvx2MatrixKernels
                                                                 : &kBaselineMatrixKernels};

}  // namespace
}  // namespace narrowcast::solver::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace narrowcast::solver {

std::vector<LevelKernels> ListLevelKernels() {
  // Highway assigns lower numbers to faster targets.
  std::map<int64_t, LevelKernels> compiled_levels;
#define NC_ADD_LEVEL(TARGET, NAMESPACE) compiled_levels[TARGET] = NAMESPACE::kLevelKernels;
  HWY_VISIT_TARGETS(NC_ADD_LEVEL)
  std::vector<LevelKernels> levels;
  for (const auto& [target, kernels] : compiled_levels) {
    if ((hwy::SupportedTargets() & target) != 0) levels.push_back(kernels);
  }
  return levels;
}

}  // namespace narrowcast::solver
#endif

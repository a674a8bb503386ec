// A scalar reference implementation of the formats. It shares no arithmetic with the kernels, so
// agreement between the two is evidence that both are correct.
//
// The functions mirror `Backend`: buffers have the sizes in the plan and any alignment, and an
// invalid element returns exactly the status that a backend must return. All are thread-safe.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "narrowcast/layout.h"
#include "narrowcast/mlp_plan.h"
#include "narrowcast/plan.h"

namespace narrowcast::reference {

absl::Status Quantize(const QuantizePlan& plan, const uint8_t* input, const MutablePlanes& output);

absl::Status Dequantize(const DequantizePlan& plan, const Planes& input, uint8_t* output);

// Returns OK if every element has a finite code, a valid scale and a value that fits in f32.
absl::Status ValidateWeights(const Layout& layout, const Planes& planes,
                             const ChunkOrigin& origin = {});

// Cast is fastest if consecutive inputs round to the same value, as sorted inputs do.
absl::Status Cast(const CastPlan& plan, const uint8_t* input, uint8_t* output);

// One output of Linear or Mlp, accumulated in f64, and the quantities that determine its error
// bounds.
struct Sum {
  double value = 0;
  double magnitude = 0;    // The sum of the terms' magnitudes.
  double flushable = 0;    // The part of `magnitude` that may be flushed: values below 2^-126.
  int64_t term_count = 0;  // The number of non-zero terms.
  bool bounded = true;     // False if an input is too large or not finite; no error bound applies.
  double input_error = 0;  // For Mlp, the error that the terms inherit from earlier steps.
};

// Returns the outputs in row-major order, or the validation error of `weights`. Reads `bias` only
// if the plan has a bias.
absl::StatusOr<std::vector<Sum>> Linear(const LinearPlan& plan, const Layout& layout,
                                        const Planes& weights, const uint8_t* activations,
                                        const uint8_t* bias = nullptr);

struct Projection {
  const Layout* layout = nullptr;  // Null for an absent gate.
  Planes planes;
  const uint8_t* bias = nullptr;
};

struct MlpInputs {
  Projections<Projection> projections;
  const uint8_t* activations;
  const uint8_t* routing_weights = nullptr;
};

// Returns the outputs in row-major order, for CheckLinear with Bound::kAnyData.
absl::StatusOr<std::vector<Sum>> Mlp(const MlpPlan& plan, const MlpInputs& inputs);

// The maximum error of an output before its final rounding.
enum class Bound : uint8_t {
  kAnyData,     // (term_count + 4) * 2^-23 * magnitude.
  kRandomData,  // 2^-18 * magnitude, guaranteed for zero-mean random data.
  kFixture,     // 1e-4 * max(1, |value|), guaranteed for the two fixtures.
};

// Returns OK if each bounded element of `output` is a value within `bound` of its sum, rounded to
// `dtype`. Otherwise returns INTERNAL with the first mismatch's index, actual and expected value.
absl::Status CheckLinear(absl::Span<const Sum> sums, Dtype dtype, const uint8_t* output,
                         Bound bound = Bound::kAnyData);

}  // namespace narrowcast::reference

#include "sums.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "narrowcast/reference/codebook.h"

namespace narrowcast::reference {

// The product of two f32 values is exact in f64.
void AddTerm(double a, double b, Sum& sum) {
  const double magnitude = std::abs(a * b);
  sum.value += a * b;
  sum.magnitude += magnitude;
  sum.term_count += magnitude != 0;
  if (std::min({std::abs(a), std::abs(b), magnitude}) < 0x1p-126) sum.flushable += magnitude;
}

double GetTolerance(const Sum& sum, Bound bound) {
  if (bound == Bound::kFixture) return 1e-4 * std::max(1.0, std::abs(sum.value));
  const double relative_error =
      bound == Bound::kRandomData ? 0x1p-18 : (sum.term_count + 4) * 0x1p-23;
  return relative_error * sum.magnitude + sum.flushable + sum.input_error;
}

double RoundToDtype(double x, Dtype dtype) {
  const Codebook* codebook = Codebook::Get(dtype);
  if (codebook == nullptr) return static_cast<float>(x);
  const size_t index = codebook->FindNearest(std::abs(x));
  return std::copysign(index < codebook->size() ? codebook->magnitude(index) : INFINITY, x);
}

absl::Status CheckLinear(absl::Span<const Sum> sums, Dtype dtype, const uint8_t* output,
                         Bound bound) {
  const FloatView values(dtype, output);
  for (size_t i = 0; i < sums.size(); ++i) {
    const Sum& sum = sums[i];
    if (!sum.bounded) continue;
    // Rounding is monotonic, so the rounded bounds of the interval are the allowed range.
    const double tolerance = GetTolerance(sum, bound);
    const double min_value = RoundToDtype(sum.value - tolerance, dtype);
    if (min_value <= values[i] && values[i] <= RoundToDtype(sum.value + tolerance, dtype)) continue;
    return absl::InternalError(
        absl::StrFormat("output %d is %.9g; expected %.17g, within %.3g before rounding to %s", i,
                        values[i], sum.value, tolerance, GetDtypeInfo(dtype).name));
  }
  return absl::OkStatus();
}

}  // namespace narrowcast::reference

#include "narrowcast/conformance/calibrated_cases.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <ranges>
#include <string>

#include "absl/strings/str_format.h"
#include "conformance/cases/cases.h"
#include "narrowcast/names.h"
#include "narrowcast/reference/calibrated.h"

namespace narrowcast::conformance {
namespace {

// With this many elements, rounding differences change the weighted error by about 1%.
constexpr int64_t kCalibratedRows = 128;
constexpr int64_t kCalibratedCols = 96;

struct CalibratedCall {
  const Format& format;
  const Tensor& input;
  const Tensor& hessian;
  QuantizeSettings settings;
  const Quantized* input_scales = nullptr;  // The planes that `settings` marks as inputs.
  std::optional<float> damping;
  bool checks_error = true;  // False if the input is too small for the limit to be reliable.
  bool is_invalid = false;   // Whether the call must fail with INVALID_ARGUMENT.
};

// Checks one call, and returns the implementation's result.
Quantized CheckCalibratedCall(CaseContext& context, const CalibratedCall& call) {
  const HessianPlan hessian_plan =
      PlanHessian(call.hessian.spec, call.format.name, call.damping).value();
  const CalibratedPlan plan =
      PlanCalibratedQuantize(call.input.spec, call.format.name, hessian_plan, call.settings)
          .value();
  const Layout& layout = plan.base.layout;
  context.BeginCall(absl::StrFormat(
      "Quantize %s to %s %s in %dx%d blocks, rule calibrated, hessian %s",
      ToString(call.input.dtype()), call.format.name, FormatShape(layout.shape()),
      layout.grid().block.rows, layout.grid().block.cols, FormatShape(call.hessian.spec.shape())));
  Quantized expected(layout, 0xA5);
  if (plan.base.has_input_scales) expected.scales = call.input_scales->scales;
  if (plan.base.has_input_global_scales) expected.global_scales = call.input_scales->global_scales;
  Quantized actual = expected;
  const uint8_t* input = call.input.bytes.data();
  const absl::Status status = context.implementation().QuantizeCalibrated(
      plan, hessian_plan, call.hessian.bytes.data(), input, actual.planes());
  if (call.is_invalid ? !absl::IsInvalidArgument(status) : !status.ok()) {
    context.Fail(absl::StrFormat("got %s %s, expected %s", absl::StatusCodeToString(status.code()),
                                 Quote(status.message()),
                                 call.is_invalid ? "INVALID_ARGUMENT" : "OK"));
  }
  if (call.is_invalid || !status.ok()) return actual;

  const auto hessian = reference::Hessian::Create(hessian_plan, call.hessian.bytes.data()).value();
  const absl::StatusOr<double> error = hessian.ComputeWeightedError(plan, input, actual.planes());
  if (!error.ok()) context.Fail(error.status().message());
  if (!error.ok() || !call.checks_error) return actual;
  context.Fail(hessian.Quantize(plan, input, expected.planes()).message());
  const double expected_error =
      hessian.ComputeWeightedError(plan, input, expected.planes()).value();
  if (*error > kMaxWeightedErrorRatio * expected_error) {
    context.Fail(absl::StrFormat(
        "the weighted error is %.6g, which is %.3f times the reference's; the limit is %g times",
        *error, *error / expected_error, kMaxWeightedErrorRatio));
  }
  return actual;
}

Tensor MakeCalibratedWeights(CaseContext& context, Dtype dtype = Dtype::kBf16) {
  return MakeRandomTensor(context.random(), dtype, {kCalibratedRows, kCalibratedCols}, 0.02);
}

Tensor MakeFullRankHessian(CaseContext& context, int64_t cols = kCalibratedCols) {
  return MakeRandomHessian(context.random(), cols, 2 * cols);
}

void TestFullHessian(CaseContext& context, const Format& format) {
  const Tensor hessian = MakeFullRankHessian(context);
  for (const Dtype dtype : kDenseDtypes) {
    CheckCalibratedCall(context, {format, MakeCalibratedWeights(context, dtype), hessian});
  }
  CheckCalibratedCall(context, {format, MakeCalibratedWeights(context), hessian, {}, nullptr, 4});
}

void TestDiagonalHessian(CaseContext& context, const Format& format) {
  Tensor diagonal = Tensor::MakeZeros(Dtype::kF32, {kCalibratedCols});
  for (int64_t i = 0; i < kCalibratedCols; ++i) {
    diagonal.set_value(i, static_cast<double>(1 << context.random().NextBelow(12)) - 1);
  }
  CheckCalibratedCall(context, {format, MakeCalibratedWeights(context), diagonal});
}

// The Hessians are singular, indefinite and zero.
void TestHessianFallbacks(CaseContext& context, const Format& format) {
  const Tensor input = MakeCalibratedWeights(context);
  CheckCalibratedCall(context,
                      {format, input, MakeRandomHessian(context.random(), kCalibratedCols, 8)});
  Tensor hessian = MakeFullRankHessian(context);
  for (const int64_t index : {int64_t{1}, kCalibratedCols}) hessian.set_value(index, 1e9);
  CheckCalibratedCall(context, {format, input, hessian});
  CheckCalibratedCall(context,
                      {format, input, Tensor::MakeZeros(Dtype::kF32, hessian.spec.shape())});
}

void TestCalibratedInputScales(CaseContext& context, const Format& format) {
  const Tensor input = MakeCalibratedWeights(context);
  const Tensor hessian = MakeFullRankHessian(context);
  Tensor doubled = input;
  for (int64_t i = 0; i < input.size(); ++i) doubled.set_value(i, 2 * input.value(i));
  const Quantized scales = Quantized::FromTensor(doubled, format);
  CheckCalibratedCall(context, {format, input, hessian, MakeInputScaleSettings(scales), &scales});
  if (!format.has_global_scale()) return;
  CheckCalibratedCall(context,
                      {format, input, hessian, {.has_input_global_scales = true}, &scales});
}

void TestCalibratedShapes(CaseContext& context, const Format& format) {
  const int64_t cols = RoundUpColumns(format, 77);
  const Tensor hessian = MakeFullRankHessian(context, cols);
  const Tensor stack = MakeRandomTensor(context.random(), Dtype::kF32, {3, 53, cols});
  CheckCalibratedCall(context, {format, stack, hessian});
  if (!format.fixed_block) {
    for (const Block block : {Block{7, 5}, Block{1, kMaxBlockDimension}}) {
      CheckCalibratedCall(context, {format, stack, hessian, {.block = block}});
    }
  }
  CheckCalibratedCall(context, {format, Tensor::MakeZeros(Dtype::kF32, {2, cols}), hessian});
  CheckCalibratedCall(context, {format, Tensor::MakeZeros(Dtype::kF32, {0, cols}), hessian});
}

// A row must have the same codes alone as at any index of a matrix, under the same shared scales.
void TestRowIndependence(CaseContext& context, const Format& format) {
  const Tensor input = MakeCalibratedWeights(context);
  const Tensor hessian = MakeFullRankHessian(context);
  QuantizeSettings settings = {.block = Block{1, format.block.cols}};
  const Quantized whole = CheckCalibratedCall(context, {format, input, hessian, settings});
  settings.has_input_global_scales = format.has_global_scale();
  // The inputs of a case must not depend on the implementation.
  const Quantized scales = Quantized::FromTensor(input, format);
  for (const int64_t row : {int64_t{0}, int64_t{61}, kCalibratedRows - 1}) {
    const Tensor single_row = Tensor::FromBits(
        input.dtype(), {kCalibratedCols},
        absl::MakeConstSpan(input.ToBits()).subspan(row * kCalibratedCols, kCalibratedCols));
    const Quantized actual = CheckCalibratedCall(
        context, {format, single_row, hessian, settings, &scales, {}, /*checks_error=*/false});
    for (int64_t col = 0; col < kCalibratedCols; ++col) {
      const int64_t index = row * kCalibratedCols + col;
      if (actual.code(col) == whole.code(index) &&
          actual.scales.bits(actual.scale_index(col)) ==
              whole.scales.bits(whole.scale_index(index))) {
        continue;
      }
      return context.Fail(absl::StrFormat(
          "column %d differs from the result for the same weights as row %d of a matrix", col,
          row));
    }
  }
}

void TestCalibratedErrors(CaseContext& context, const Format& format) {
  Tensor input = MakeRandomTensor(context.random(), Dtype::kF32, {2, kCalibratedCols});
  const Tensor valid_hessian = MakeFullRankHessian(context);
  const auto expect_rejected = [&](int64_t row, int64_t col, double value, bool is_symmetric) {
    Tensor hessian = valid_hessian;
    hessian.set_value(row * kCalibratedCols + col, value);
    if (is_symmetric) hessian.set_value(col * kCalibratedCols + row, value);
    CheckCalibratedCall(context,
                        {.format = format, .input = input, .hessian = hessian, .is_invalid = true});
  };
  expect_rejected(5, 5, NAN, true);
  expect_rejected(5, 5, -1, true);
  expect_rejected(3, 70, INFINITY, true);
  expect_rejected(3, 70, 1e6, false);
  expect_rejected(kCalibratedCols - 1, kCalibratedCols - 2, NAN, false);
  input.set_value(100, INFINITY);
  CheckCalibratedCall(
      context, {.format = format, .input = input, .hessian = valid_hessian, .is_invalid = true});
}

}  // namespace

Tensor MakeRandomHessian(Random& random, int64_t cols, int64_t input_count) {
  std::vector<double> deviations(cols);
  for (double& deviation : deviations) deviation = static_cast<double>(2 + random.NextBelow(7));
  std::vector<double> sums(cols * cols);
  std::vector<double> input(cols);
  for (int64_t i = 0; i < input_count; ++i) {
    double state = random.NextApproxNormal();
    for (int64_t col = 0; col < cols; ++col) {
      state = 0.875 * state + 0.5 * random.NextApproxNormal();
      input[col] = state * deviations[col];
    }
    for (int64_t row = 0; row < cols; ++row) {
      for (int64_t col = 0; col < cols; ++col) sums[row * cols + col] += input[row] * input[col];
    }
  }
  return Tensor::FromValues(Dtype::kF32, {cols, cols}, sums);
}

std::vector<Case> MakeCalibratedCases() {
  Cases cases;
  const auto add_cases = [&](std::string_view name, void (*run)(CaseContext&, const Format&)) {
    AddForFormats(cases, "calibrated", name, run,
                  [](const Format& format) { return format.supports_calibration(); });
  };
  add_cases("hessian", TestFullHessian);
  add_cases("diagonal", TestDiagonalHessian);
  add_cases("fallbacks", TestHessianFallbacks);
  add_cases("input_scales", TestCalibratedInputScales);
  add_cases("shapes", TestCalibratedShapes);
  add_cases("row_independence", TestRowIndependence);
  add_cases("errors", TestCalibratedErrors);
  for (Case& test_case : cases) {
    test_case.run = [run = test_case.run](CaseContext& context) {
      if (context.is_selected(CallKind::kQuantize, Rule::kCalibrated)) run(context);
    };
  }
  return cases;
}

}  // namespace narrowcast::conformance

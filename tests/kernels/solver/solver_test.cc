#include "narrowcast/solver.h"

#include <algorithm>
#include <atomic>
#include <cfloat>
#include <cmath>
#include <ranges>
#include <string>

#include "gmock/gmock.h"
#include "kernels/solver/hessian.h"
#include "narrowcast/cancellation_scope.h"
#include "narrowcast/conformance/calibrated_cases.h"
#include "narrowcast/reference.h"
#include "narrowcast/reference/calibrated.h"
#include "tests/kernels/backend/backend_implementation.h"

namespace narrowcast {
namespace {

using conformance::GetFormat;
using conformance::MakeRandomHessian;
using conformance::MakeRandomTensor;
using conformance::Quantized;
using conformance::Random;
using conformance::Tensor;
using testing::HasSubstr;

Backend& GetBackend() {
  static const std::unique_ptr<Backend> backend = MakeCpuBackend({.threads = 1}).value();
  return *backend;
}

class SolverImplementation : public BackendImplementation {
 public:
  explicit SolverImplementation(const CpuOptions& options = {})
      : BackendImplementation(GetBackend()), solver_(MakeSolver(GetBackend(), options).value()) {}

  absl::StatusOr<std::unique_ptr<const FactoredHessian>> Factor(const HessianPlan& plan,
                                                                const uint8_t* data) {
    NC_ASSIGN_OR_RETURN(HessianBuffer buffer, HessianBuffer::Allocate(plan));
    std::copy_n(data, plan.bytes(), buffer.data());
    return solver_->Factor(std::move(buffer));
  }

  absl::StatusOr<std::unique_ptr<const FactoredHessian>> Factor(const Tensor& hessian,
                                                                std::string_view format) {
    return Factor(PlanHessian(hessian.spec, format).value(), hessian.bytes.data());
  }

  absl::Status QuantizeCalibrated(const CalibratedPlan& plan, const HessianPlan& hessian_plan,
                                  const uint8_t* hessian, const uint8_t* input,
                                  const MutablePlanes& output) override {
    NC_ASSIGN_OR_RETURN(const auto factored, Factor(hessian_plan, hessian));
    return solver_->Quantize(plan, *factored, input, output);
  }

  // An nvfp4 call uses `global_scale` if it is set.
  absl::StatusOr<Quantized> QuantizeTensor(const Tensor& input, std::string_view format,
                                           const FactoredHessian& hessian,
                                           std::optional<float> global_scale = std::nullopt) {
    const QuantizeSettings settings = {
        .block = Block{1, GetFormat(format).block.cols},
        .has_input_global_scales = global_scale && GetFormat(format).has_global_scale()};
    NC_ASSIGN_OR_RETURN(const CalibratedPlan plan,
                        PlanCalibratedQuantize(input.spec, format, hessian.plan(), settings));
    Quantized output(plan.base.layout);
    if (settings.has_input_global_scales) output.global_scales.set_value(0, *global_scale);
    NC_RETURN_IF_ERROR(solver_->Quantize(plan, hessian, input.bytes.data(), output.planes()));
    return output;
  }

 private:
  std::unique_ptr<Solver> solver_;
};

Tensor SliceRows(const Tensor& matrix, int64_t begin, int64_t end) {
  const int64_t row_bytes = matrix.spec.bytes() / matrix.spec.shape()[0];
  Tensor slice = Tensor::MakeZeros(matrix.dtype(), {end - begin, matrix.spec.shape()[1]});
  std::copy_n(&matrix.bytes[begin * row_bytes], slice.bytes.size(), slice.bytes.begin());
  return slice;
}

class SolverLevel : public testing::TestWithParam<std::string> {
 protected:
  Random random_{1, "solver"};
  SolverImplementation solver_{{.threads = 1, .level = GetParam()}};
};

INSTANTIATE_TEST_SUITE_P(, SolverLevel, testing::ValuesIn(ListCpuLevels()),
                         [](const auto& info) { return info.param; });

TEST_P(SolverLevel, PassesConformance) {
  for (const conformance::Case& test_case : conformance::MakeCalibratedCases()) {
    EXPECT_EQ(conformance::RunCase(test_case, solver_, 1).failure, "") << test_case.name;
  }
}

// The Hessian spans three tiles of the factorization and two products of the sweep. A row differs
// from the reference's only if an f32 target falls on the other side of a rounding boundary.
TEST_P(SolverLevel, MatchesReferenceInMostRows) {
  static Random random(1, "hessian");
  static const Tensor hessian = MakeRandomHessian(random, 608, 64);
  static const HessianPlan hessian_plan = PlanHessian(hessian.spec, "nvfp4").value();
  static const auto expected_hessian =
      *reference::Hessian::Create(hessian_plan, hessian.bytes.data());
  const Tensor input = MakeRandomTensor(random_, Dtype::kBf16, {20, 608});
  const CalibratedPlan plan = PlanCalibratedQuantize(input.spec, "nvfp4", hessian_plan).value();
  Quantized expected(plan.base.layout);
  ASSERT_TRUE(expected_hessian.Quantize(plan, input.bytes.data(), expected.planes()).ok());
  const Quantized actual =
      *solver_.QuantizeTensor(input, "nvfp4", **solver_.Factor(hessian, "nvfp4"));
  int equal_row_count = 0;
  for (int64_t row = 0; row < 20; ++row) {
    equal_row_count +=
        std::ranges::all_of(std::views::iota(row * 608, (row + 1) * 608),
                            [&](int64_t i) { return actual.code(i) == expected.code(i); });
  }
  EXPECT_GE(equal_row_count, 15);
}

// A difference of one ulp rarely changes a code, so this test and the next compare intermediate
// bits.
TEST_P(SolverLevel, ProductBitsDoNotDependOnRowIndexOrCount) {
  const std::vector<std::string> levels = ListCpuLevels();
  const solver::MatrixKernels& kernels =
      *solver::ListLevelKernels()[std::ranges::find(levels, GetParam()) - levels.begin()].matrix;
  std::vector<float> values(256 * 1024);
  for (float& value : values) value = random_.NextApproxNormal();
  for (const auto& [depth, cols] :
       {std::pair(1, 16), {13, 16}, {16, 16}, {48, 32}, {129, 272}, {256, 400}, {256, 1024}}) {
    std::vector<float> expected(cols);
    for (int64_t rows = solver::kRowGroupSize; rows <= 384; rows += solver::kRowGroupSize) {
      // All rows have the same operands.
      std::vector<float> left;
      std::vector<float> result(rows * cols, 1);
      for (int64_t i = 0; i < depth; ++i) left.insert(left.end(), rows, values[i]);
      kernels.add_product({left.data(), rows, depth, rows}, {values.data(), depth, cols, depth},
                          {result.data(), rows, cols, rows});
      for (int64_t col = 0; col < cols; ++col) {
        if (rows == solver::kRowGroupSize) expected[col] = result[col * rows];
        ASSERT_EQ(std::count(&result[col * rows], &result[col * rows] + rows, expected[col]), rows)
            << "depth " << depth << ", column " << col << " of " << cols;
      }
    }
  }
}

TEST_P(SolverLevel, PivotsDoNotDependOnThreads) {
  const Tensor hessian = MakeRandomHessian(random_, 900, 4);
  const auto compute_pivots = [&](int threads) {
    const auto factored = *SolverImplementation({threads, GetParam()}).Factor(hessian, "mxfp8");
    return static_cast<const solver::HessianFactors&>(*factored).pivots;
  };
  EXPECT_TRUE(compute_pivots(1) == compute_pivots(3));
}

TEST_P(SolverLevel, BytesDoNotDependOnChunksOrThreads) {
  SolverImplementation threaded_solver({.threads = 3, .level = GetParam()});
  for (const auto& [format, cols] :
       {std::pair("nvfp4", 592), {"mxfp4", 96}, {"block_fp8_f32", 1105}}) {
    const Tensor hessian = MakeRandomHessian(random_, cols, 8);
    const Tensor input = MakeRandomTensor(random_, Dtype::kF32, {400, cols});
    const Quantized expected =
        *solver_.QuantizeTensor(input, format, **solver_.Factor(hessian, format), 0.002F);
    const auto factored = *threaded_solver.Factor(hessian, format);
    conformance::Bytes codes;
    conformance::Bytes scales;
    for (const auto& [begin, end] : {std::pair(0, 1), {1, 50}, {50, 63}, {63, 400}}) {
      const Quantized chunk =
          *threaded_solver.QuantizeTensor(SliceRows(input, begin, end), format, *factored, 0.002F);
      codes.append_range(chunk.codes);
      scales.append_range(chunk.scales.bytes);
    }
    EXPECT_TRUE(codes == expected.codes) << format;
    EXPECT_TRUE(scales == expected.scales.bytes) << format;
  }
}

TEST_P(SolverLevel, ExtremeWeightsGiveValidOutput) {
  const Tensor hessian = MakeRandomHessian(random_, 64, 128);
  for (const char* format : {"nvfp4", "mxfp4", "mxfp8", "block_fp8_f32"}) {
    for (const double deviation : {1e-44, 1e-38, double{FLT_MAX}}) {
      const Tensor input = MakeRandomTensor(random_, Dtype::kF32, {8, 64}, deviation);
      const Quantized output =
          *solver_.QuantizeTensor(input, format, **solver_.Factor(hessian, format));
      EXPECT_EQ(reference::ValidateWeights(output.layout, output.planes()), absl::OkStatus())
          << format << " " << deviation;
    }
  }
}

TEST(Solver, CodesDoNotDependOnPowerOfTwoFactors) {
  Random random(1, "factors");
  SolverImplementation solver;
  const Tensor hessian = MakeRandomHessian(random, 64, 128);
  const Tensor input = MakeRandomTensor(random, Dtype::kF32, {8, 64});
  const auto scale_tensor = [](Tensor tensor, int exponent) {
    for (int64_t i = 0; i < tensor.size(); ++i)
      tensor.set_value(i, std::ldexp(tensor.value(i), exponent));
    return tensor;
  };
  for (const char* format : {"nvfp4", "mxfp4"}) {
    const auto quantize = [&](int exponent) {
      const auto factored = *solver.Factor(scale_tensor(hessian, exponent), format);
      return solver.QuantizeTensor(scale_tensor(input, exponent), format, *factored)->codes;
    };
    EXPECT_EQ(quantize(90), quantize(0)) << format;
    EXPECT_EQ(quantize(-90), quantize(0)) << format;
  }
}

TEST(Solver, ReportsFallback) {
  Random random(1, "fallback");
  const auto get_fallback = [](const Tensor& hessian) -> std::string {
    return ToString((*SolverImplementation().Factor(hessian, "nvfp4"))->fallback());
  };
  Tensor hessian = MakeRandomHessian(random, 64, 256);
  EXPECT_EQ(get_fallback(hessian), "");
  EXPECT_EQ(get_fallback(MakeRandomHessian(random, 64, 4)), "damping");
  for (const double value : {1e6, double{FLT_MAX}}) {
    for (const int64_t index : {1, 64}) hessian.set_value(index, value);
    EXPECT_EQ(get_fallback(hessian), "diagonal");
  }
  EXPECT_EQ(get_fallback(Tensor::MakeZeros(Dtype::kF32, {64, 64})), "unweighted");
  EXPECT_EQ(get_fallback(Tensor::MakeZeros(Dtype::kF32, {64})), "unweighted");
}

TEST(Solver, HessianErrorNamesElement) {
  const auto get_error = [](const std::vector<double>& values) {
    Tensor hessian = Tensor::MakeZeros(Dtype::kF32, {2, 2});
    for (int64_t i = 0; i < 4; ++i) hessian.set_value(i, values[i]);
    return SolverImplementation().Factor(hessian, "mxfp8").status().ToString();
  };
  EXPECT_THAT(get_error({4, 1, 2, 4}),
              HasSubstr("got 2 at row 1, column 0 and 1 at row 0, column 1"));
  EXPECT_THAT(get_error({4, 1, INFINITY, 4}), HasSubstr("finite, got inf at row 1, column 0"));
  EXPECT_THAT(get_error({4, 1, 1, -4}), HasSubstr("got -4 in column 1"));
  EXPECT_EQ(get_error({4, 1, 1.00001, 4}), "OK");
}

TEST(Solver, ReturnsCancelled) {
  Random random(1, "cancel");
  SolverImplementation solver;
  const Tensor hessian = MakeRandomHessian(random, 32, 64);
  const auto factored = *solver.Factor(hessian, "nvfp4");
  const std::atomic<bool> cancelled = true;
  const CancellationScope scope(&cancelled);
  EXPECT_TRUE(absl::IsCancelled(solver.Factor(hessian, "nvfp4").status()));
  EXPECT_TRUE(absl::IsCancelled(solver.QuantizeTensor(hessian, "nvfp4", *factored).status()));
}

TEST(CalibratedPlan, RejectsInvalidRequests) {
  const auto make_spec = [](const Shape& shape, Dtype dtype = Dtype::kF32) {
    return TensorSpec::Create(dtype, shape, "tensor").value();
  };
  const auto expect_error = [](const auto& result, const std::string& text) {
    EXPECT_TRUE(absl::IsInvalidArgument(result.status())) << text;
    EXPECT_THAT(result.status().message(), HasSubstr(text));
  };
  for (const Shape& shape : {Shape{}, {0}, {32, 64}, {32, 32, 32}}) {
    expect_error(PlanHessian(make_spec(shape), "nvfp4"), "[cols, cols]");
  }
  const TensorSpec spec = make_spec({32, 32});
  expect_error(PlanHessian(make_spec({32}, Dtype::kF64), "nvfp4"), "must be f32");
  expect_error(PlanHessian(make_spec({48}), "mxfp4"), "multiple of 32");
  expect_error(PlanHessian(spec, "hif8"), "does not apply to hif8");
  expect_error(PlanHessian(spec, "nvfp4", NAN), "damping");
  expect_error(PlanQuantize(spec, "nvfp4", {.rule = Rule::kCalibrated}), "needs a hessian");

  const HessianPlan hessian = PlanHessian(spec, "nvfp4").value();
  expect_error(PlanCalibratedQuantize(make_spec({32, 64}), "nvfp4", hessian), "[64, 64]");
  expect_error(PlanCalibratedQuantize(spec, "mxfp4", hessian), "groups of 16 columns");
  expect_error(PlanCalibratedQuantize(spec, "nvfp4", hessian, {.rule = Rule::kSearch}), "search");
  expect_error(PlanCalibratedQuantize(spec, "nvfp4", hessian, {.scales_only = true}),
               "scales_only");
  EXPECT_TRUE(PlanCalibratedQuantize(spec, "block_fp8_f32", hessian).ok());
}

// Ignores the Hessian, and uses the best rule that needs none.
class UncalibratedImplementation : public SolverImplementation {
  absl::Status QuantizeCalibrated(const CalibratedPlan& plan, const HessianPlan& /*hessian_plan*/,
                                  const uint8_t* /*hessian*/, const uint8_t* input,
                                  const MutablePlanes& output) override {
    QuantizePlan base = plan.base;
    if (base.layout.format().supports_rule(Rule::kSearch)) base.rule = Rule::kSearch;
    return Quantize(base, input, output);
  }
};

TEST(CalibratedCases, DetectIgnoredHessian) {
  UncalibratedImplementation implementation;
  const std::vector<std::string> filters = {"*/hessian", "*/fallbacks", "nvfp4/diagonal"};
  const auto cases = conformance::SelectCases(conformance::MakeCalibratedCases(), filters);
  ASSERT_EQ(cases.size(), 11);
  for (const conformance::Case& test_case : cases) {
    EXPECT_THAT(conformance::RunCase(test_case, implementation, 1).failure,
                HasSubstr("times the reference's"))
        << test_case.name;
  }
}

}  // namespace
}  // namespace narrowcast

// Tests the CPU kernel paths that only large or unusual inputs reach.
#include <gtest/gtest.h>

#include <cfenv>
#include <cmath>
#include <deque>

#include "narrowcast/conformance/case_context.h"
#include "narrowcast/cpu_backend.h"
#include "narrowcast/names.h"
#include "tests/kernels/backend/backend_implementation.h"

namespace narrowcast::conformance {
namespace {

constexpr int64_t kFullAxis = kMaxBlockDimension;

const Format& GetFormat(std::string_view name) { return **ParseFormat(name); }

void ExpectCasePasses(const CpuOptions& options, const std::function<void(CaseContext&)>& run) {
  const auto backend = *MakeCpuBackend(options);
  BackendImplementation implementation(*backend);
  EXPECT_EQ(conformance::RunCase({"cpu", run}, implementation, 1).failure, "");
}

using CpuLevelTest = testing::TestWithParam<std::string>;

TEST_P(CpuLevelTest, RoundTripsBlocksThatSpanTiles) {
  ExpectCasePasses({3, GetParam()}, [](CaseContext& context) {
    const auto check_round_trip = [&](const Shape& shape, Block block) {
      const Tensor input =
          MakeRandomTensor(context.random(), context.random().PickItem(kDenseDtypes), shape, 9, 9);
      const Format& format = GetFormat(context.random().NextBelow(2) == 0 ? "block_fp8" : "hif8");
      context.Dequantize(context.Quantize(input, format, {block}), input.dtype());
    };
    check_round_trip({2, 1100, 40}, {600, 16});
    check_round_trip({530, 70}, {kFullAxis, 3});
    check_round_trip({70, 9000}, {65, 8500});
    check_round_trip({5, 21000}, {2, 10000});
    check_round_trip({3, 9000}, {2, 7});
    check_round_trip({2, 9000}, {1, 48});
    check_round_trip({2, 90, 200}, {1, 32});
    check_round_trip({300, 65}, {1, 16});
    check_round_trip({2, 21, 1001}, {1, kFullAxis});
    check_round_trip({300, 2300}, {256, 96});
    check_round_trip({1100001}, {1, 530000});
  });
}

TEST_P(CpuLevelTest, QuantizeReportsLowestErrorIndexAcrossTiles) {
  ExpectCasePasses({3, GetParam()}, [](CaseContext& context) {
    Tensor input = Tensor::MakeZeros(Dtype::kBf16, {256, 9000});
    for (const int64_t index : {9000 * 200, 9000 * 5 + 1, 9000 * 4 + 8999})
      input.set_value(index, NAN);
    context.Quantize(input, GetFormat("block_fp8"), {}, nullptr, 9000 * 4 + 8999);
  });
}

TEST_P(CpuLevelTest, ValidateWeightsReportsLowestErrorIndexAcrossTiles) {
  const auto backend = *MakeCpuBackend({3, GetParam()});
  Quantized weights = Quantized::MakeZeros(GetFormat("block_fp8"), {256, 9000});
  EXPECT_EQ(backend->ValidateWeights(weights.layout, weights.planes()), absl::OkStatus());
  for (const int64_t index : {9000 * 200, 9000 * 5 + 1, 9000 * 4 + 8999}) {
    weights.set_code(index, 0x7F);  // NaN
    const absl::Status status = backend->ValidateWeights(weights.layout, weights.planes());
    EXPECT_EQ(FaultIndex(status), index);
    EXPECT_EQ(status, backend->Load(weights.layout, weights.planes()).status());
  }
}

TEST_P(CpuLevelTest, DequantizeValidatesShortRowsWithPerRowScales) {
  ExpectCasePasses({1, GetParam()}, [](CaseContext& context) {
    Quantized planes = Quantized::MakeZeros(GetFormat("mxfp8"), {50, 70});
    planes.scales.set_bits(planes.scale_index(70 * 7 + 69), 140);
    planes.set_code(70 * 8, 0x7E);
    context.Dequantize(planes, Dtype::kF16);
    planes.set_code(70 * 7 + 69, 0x7E);
    context.Dequantize(planes, Dtype::kF16, 70 * 7 + 69);
  });
}

TEST_P(CpuLevelTest, ValidationIgnoresStaleScalesFromPreviousCall) {
  ExpectCasePasses({1, GetParam()}, [](CaseContext& context) {
    for (const int64_t cols : {3, 4, 8}) {
      Quantized previous = Quantized::MakeZeros(GetFormat("block_fp8"), {1, 64}, Block{1, cols});
      previous.scales.set_bits(48 / cols, 255);
      context.Dequantize(previous, Dtype::kF32, 48);
      Quantized current = Quantized::MakeZeros(GetFormat("block_fp8"), {1, 36}, Block{1, cols});
      current.scales.set_bits(0, 254);
      current.set_code(0, 0x7E);
      context.Dequantize(current, Dtype::kF32, 0);
      context.Load(current, 0);
    }
  });
}

TEST_P(CpuLevelTest, LinearPreservesTinyActivationsWithLargeScales) {
  ExpectCasePasses({1, GetParam()}, [](CaseContext& context) {
    for (const Format& format : kFormats) {
      for (const int exponent : {-120, 0, 4, 12, 60}) {
        Quantized weights =
            MakeRandomPlanes(context.random(), format, {70, 32}, std::nullopt, exponent);
        for (int64_t i = 0; i < 70 * 32; i += 32) weights.set_code(i, 1);
        const LoadedWeights loaded = context.Load(weights);
        for (const double activation : {0x1.234567p-126, 0x1.FFFFFEp95}) {
          context.Linear(Tensor::FromValues(Dtype::kF32, {1, 32}, {activation}), loaded);
          context.Linear(Tensor::FromValues(Dtype::kBf16, {1, 32}, {activation / 1.01 + 0x1p-130}),
                         loaded);
        }
      }
    }
  });
}

TEST_P(CpuLevelTest, LinearPreservesSubnormalSumOfNormalProducts) {
  ExpectCasePasses({1, GetParam()}, [](CaseContext& context) {
    Quantized weights = Quantized::MakeZeros(GetFormat("block_fp8"), {1, 4});
    weights.scales.set_bits(0, 127);
    for (int64_t i = 0; i < 4; ++i) weights.set_code(i, 0x38);  // 1.0
    const LoadedWeights loaded = context.Load(weights);
    context.Linear(Tensor::FromValues(Dtype::kBf16, {1, 4}, {0x1.02p-120, -0x1p-120, 0, 0}), loaded,
                   {Dtype::kF32});
  });
}

TEST_P(CpuLevelTest, LinearHandlesBlockBoundaryInsideColumnPair) {
  ExpectCasePasses({1, GetParam()}, [](CaseContext& context) {
    for (const int64_t cols : {1, 129, 263, 264}) {
      for (const Block block :
           {Block{1, 1}, {1, 33}, {1, 34}, {1, cols}, {1, kFullAxis}, {128, 2}}) {
        const Quantized weights =
            MakeRandomPlanes(context.random(), GetFormat("block_fp8"), {130, cols}, block);
        const LoadedWeights loaded = context.Load(weights);
        for (const int64_t rows : {1, 2, 7}) {
          context.Linear(MakeRandomTensor(context.random(), Dtype::kBf16, {rows, cols}), loaded);
        }
      }
    }
  });
}

TEST_P(CpuLevelTest, LinearIsInvariantToBatchAndThreadCount) {
  const auto serial_backend = *MakeCpuBackend({1, GetParam()});
  const auto batched_backend = *MakeCpuBackend({3, GetParam()});
  Random random(1, "batch");
  for (const Format& format : kFormats) {
    const Quantized weights = MakeRandomPlanes(random, format, {210, RoundUpColumns(format, 4500)});
    const auto serial_bank = *serial_backend->Load(weights.layout, weights.planes());
    const auto batched_bank = *batched_backend->Load(weights.layout, weights.planes());
    const Tensor bias = MakeRandomTensor(random, Dtype::kF16, {210});
    std::deque<Tensor> inputs;
    std::deque<LinearPlan> plans;
    std::deque<Bytes> expected;
    std::deque<Bytes> actual;
    std::vector<LinearCall> calls;
    for (const int64_t rows : {1, 2, 3, 0, 4, 5, 7, 260, 1}) {
      const Dtype dtype = rows == 2 || rows == 3 ? Dtype::kBf16 : random.PickItem(kDenseDtypes);
      Tensor& input =
          inputs.emplace_back(MakeRandomTensor(random, dtype, {rows, weights.layout.grid().cols}));
      if (rows == 3) input.set_value(0, 0x1p-100);  // This row cannot use bf16 dot products.
      const LinearPlan& plan = plans.emplace_back(
          *PlanLinear(input.spec, weights.layout,
                      {random.PickItem(kDenseDtypes),
                       rows % 2 == 0 ? std::optional(bias.spec) : std::nullopt}));
      LinearCall call{&plan, input.bytes.data(), bias.bytes.data(),
                      expected.emplace_back(plan.output.bytes()).data()};
      ASSERT_TRUE(serial_backend->Linear(*serial_bank, {call}).ok());
      call.output = actual.emplace_back(plan.output.bytes()).data();
      calls.push_back(call);
    }
    ASSERT_TRUE(batched_backend->Linear(*batched_bank, calls).ok());
    EXPECT_TRUE(actual == expected) << format.name;
  }
}

TEST_P(CpuLevelTest, LinearGivesSameBitsInEveryTileShape) {
  constexpr int64_t kMaxRows = 26;
  const auto backend = *MakeCpuBackend({1, GetParam()});
  Random random(1, "tiles");
  for (const char* format : {"fp4_planar", "nvfp4", "mxfp8"}) {
    // The last panel is full, at most half full, or more than half full.
    for (const int64_t out : {448, 275, 57}) {
      const Quantized weights = MakeRandomPlanes(random, GetFormat(format), {out, 288});
      const auto bank = *backend->Load(weights.layout, weights.planes());
      const Tensor input = MakeRandomTensor(random, Dtype::kF32, {kMaxRows, 288});
      const auto multiply_first_rows = [&](int64_t rows) {
        const LinearPlan plan =
            *PlanLinear(*TensorSpec::Create(Dtype::kF32, {rows, 288}, "input"), weights.layout);
        Bytes output(plan.output.bytes());
        EXPECT_TRUE(
            backend->Linear(*bank, {{&plan, input.bytes.data(), nullptr, output.data()}}).ok());
        return output;
      };
      const Bytes expected = multiply_first_rows(kMaxRows);
      for (int64_t rows = 1; rows < kMaxRows; ++rows) {
        EXPECT_TRUE(std::ranges::starts_with(expected, multiply_first_rows(rows)))
            << format << ", " << out << " outputs, " << rows << " rows";
      }
    }
  }
}

TEST_P(CpuLevelTest, LinearSumsSegmentsOfLongRows) {
  ExpectCasePasses({3, GetParam()}, [](CaseContext& context) {
    const auto check_linear = [&](const char* format, int64_t cols, std::optional<Block> block) {
      const Quantized weights =
          MakeRandomPlanes(context.random(), GetFormat(format), {70, cols}, block);
      const LoadedWeights loaded = context.Load(weights);
      const Tensor bias = MakeRandomTensor(context.random(), Dtype::kF32, {70});
      for (const Dtype dtype : kDenseDtypes) {
        context.Linear(MakeRandomTensor(context.random(), dtype, {2, cols}), loaded,
                       {.output = Dtype::kF32, .bias = &bias});
      }
    };
    check_linear("nvfp4", 12304, std::nullopt);
    check_linear("block_fp8_f32", 8301, std::nullopt);
    check_linear("block_fp8", 8301, Block{1, 33});
    check_linear("hif8", 8301, std::nullopt);
  });
}

TEST_P(CpuLevelTest, QuantizeFindsGlobalAmaxInEveryReadStream) {
  ExpectCasePasses({1, GetParam()}, [](CaseContext& context) {
    constexpr int64_t kCols = 20016;
    for (const int64_t index : {0L, kCols / 3, 2 * kCols / 3, kCols - 200, kCols - 1}) {
      Tensor input = MakeRandomTensor(context.random(), Dtype::kBf16, {1, kCols});
      input.set_value(index, -1000);
      context.Quantize(input, GetFormat("nvfp4"));
    }
  });
}

TEST_P(CpuLevelTest, LargeBankMemoryOverheadIsAtMost15Percent) {
  const auto backend = *MakeCpuBackend({1, GetParam()});
  for (const Format& format : kFormats) {
    for (const Block block :
         {Block{1, 1}, {2, 2}, {8, 8}, {32, 32}, {128, 1}, {1, 32}, {128, 128}, {kFullAxis, 40}}) {
      for (const int64_t rows : {1024, 1025, 14336}) {
        const Layout layout =
            *Layout::Create(format.name, {rows, 1024}, format.fixed_block ? format.block : block);
        EXPECT_LE(backend->GetBankBytes(layout), 1.15 * layout.bytes())
            << format.name << " " << rows << " " << block.rows << "x" << block.cols;
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, CpuLevelTest, testing::ValuesIn(ListCpuLevels()),
                         [](const auto& info) { return info.param; });

TEST(CpuKernels, WritesLargeOutputsWithNonTemporalStores) {
  // An odd column count gives each row a different alignment.
  ExpectCasePasses({}, [](CaseContext& context) {
    Tensor input = MakeRandomTensor(context.random(), Dtype::kBf16, {2050, 4099});
    context.Dequantize(context.Quantize(input, GetFormat("block_fp8")), Dtype::kF32);
    for (const Block block :
         {Block{1, 32}, Block{1, kFullAxis}, Block{128, 128}, Block{kFullAxis, kFullAxis}}) {
      context.Dequantize(
          MakeRandomPlanes(context.random(), GetFormat("block_fp8"), {9400, 225}, block),
          Dtype::kF32);
    }
    context.Dequantize(MakeRandomPlanes(context.random(), GetFormat("hif8"), {200, 10501}),
                       Dtype::kF32);
    input.set_value(4099 * 1000, NAN);
    context.Cast(input, Dtype::kF32);
  });
}

TEST(CpuKernels, LinearHandlesLargeRowAndColumnCounts) {
  ExpectCasePasses({}, [](CaseContext& context) {
    for (const auto [rows, cols] : {Block{70000, 2}, Block{2, 1200000}}) {
      const Quantized weights =
          MakeRandomPlanes(context.random(), GetFormat("block_fp8"), {2, cols});
      context.Linear(MakeRandomTensor(context.random(), Dtype::kBf16, {rows, cols}),
                     context.Load(weights));
    }
  });
}

TEST(CpuKernels, IgnoresAndRestoresCallerRoundingMode) {
  Random random(1, "mode");
  const Tensor input = MakeRandomTensor(random, Dtype::kF32, {64, 64});
  const Quantized expected = Quantized::FromTensor(input, GetFormat("hif8"));
  const QuantizePlan plan = *PlanQuantize(input.spec, "hif8");
  Quantized actual(plan.layout);
  const auto backend = *MakeCpuBackend();
  std::fesetround(FE_UPWARD);
  const absl::Status status = backend->Quantize(plan, input.bytes.data(), actual.planes());
  EXPECT_EQ(std::fegetround(), FE_UPWARD);
  std::fesetround(FE_TONEAREST);
  EXPECT_TRUE(status.ok());
  EXPECT_EQ(actual.scales.bytes, expected.scales.bytes);
}

TEST(CpuKernels, RejectsUnknownLevelAndListsSupportedLevels) {
  const absl::Status status = MakeCpuBackend({.level = "mmx"}).status();
  EXPECT_TRUE(absl::IsInvalidArgument(status));
  EXPECT_NE(status.message().find(ListCpuLevels().front()), std::string::npos);
}

}  // namespace
}  // namespace narrowcast::conformance

// Tests that the conformance suite detects and describes bugs injected into a server's backend.
#include <algorithm>
#include <cmath>
#include <memory>
#include <string>

#include "gmock/gmock.h"
#include "narrowcast/conformance/server_implementation.h"
#include "narrowcast/conformance/test_data.h"
#include "narrowcast/cpu_backend.h"
#include "narrowcast/status_macros.h"
#include "tests/server/test_server.h"

namespace narrowcast::conformance {
namespace {

using testing::ContainsRegex;

enum class InjectedFault : uint8_t {
  kNone,
  kTiesAway,
  kSwappedNibbles,  // In both Quantize and Dequantize, so a round trip does not detect it.
  kWrongPartialBlockScale,
  kLostNegativeZero,
  kAcceptedNanCode,
  kBatchDependentSum,  // Differs by one ulp, which is within the error bound.
  kApproximateGelu,
  kUnskippedExpert,
};

Quantized CopyPlanes(const Layout& layout, const Planes& planes) {
  Quantized tensor(layout);
  std::copy_n(planes.codes, tensor.codes.size(), tensor.codes.begin());
  std::copy_n(planes.scales, tensor.scales.bytes.size(), tensor.scales.bytes.begin());
  std::copy_n(planes.global_scales, tensor.global_scales.bytes.size(),
              tensor.global_scales.bytes.begin());
  return tensor;
}

class FaultyBackend : public Backend {
 public:
  explicit FaultyBackend(InjectedFault fault) : fault_(fault) {}

  Device device() const override { return delegate_->device(); }
  int64_t GetBankBytes(const Layout& layout) const override {
    return delegate_->GetBankBytes(layout);
  }
  absl::Status Cast(const CastPlan& plan, const uint8_t* input, uint8_t* output) override {
    return delegate_->Cast(plan, input, output);
  }

  absl::Status Quantize(const QuantizePlan& plan, const uint8_t* input,
                        const MutablePlanes& output) override {
    NC_RETURN_IF_ERROR(delegate_->Quantize(plan, input, output));
    if (plan.scales_only) return absl::OkStatus();
    Quantized tensor = CopyPlanes(plan.layout, output);
    if (fault_ == InjectedFault::kTiesAway) RoundTiesAway({plan.input, input}, tensor);
    SwapNibbles(tensor);
    std::ranges::copy(tensor.codes, output.codes);
    return absl::OkStatus();
  }

  absl::Status Dequantize(const DequantizePlan& plan, const Planes& input,
                          uint8_t* output) override {
    NC_RETURN_IF_ERROR(
        delegate_->Dequantize(plan, CorruptInput(plan.layout, input).planes(), output));
    const Dtype dtype = plan.output.dtype();
    for (int64_t i = 0; fault_ == InjectedFault::kLostNegativeZero && i < plan.output.elements();
         ++i) {
      if (reference::FloatView(dtype, output)[i] == 0) reference::StoreBits(dtype, 0, output, i);
    }
    return absl::OkStatus();
  }

  absl::Status ValidateWeights(const Layout& layout, const Planes& planes) override {
    return delegate_->ValidateWeights(layout, CorruptInput(layout, planes).planes());
  }

  absl::StatusOr<std::unique_ptr<Bank>> Load(const Layout& layout, const Planes& planes) override {
    return delegate_->Load(layout, CorruptInput(layout, planes).planes());
  }

  absl::Status Linear(const Bank& bank, absl::Span<const LinearCall> calls) override {
    NC_RETURN_IF_ERROR(delegate_->Linear(bank, calls));
    for (const LinearCall& call : calls) {
      if (fault_ == InjectedFault::kBatchDependentSum && call.plan->rows > 64) call.output[0] ^= 1;
    }
    return absl::OkStatus();
  }

  absl::Status Mlp(const Projections<const Bank*>& banks,
                   absl::Span<const MlpCall> calls) override {
    for (MlpCall call : calls) {
      MlpPlan plan = *call.plan;
      if (fault_ == InjectedFault::kApproximateGelu &&
          plan.activation.kind == ActivationKind::kGelu) {
        plan.activation.kind = ActivationKind::kGeluTanh;
      }
      if (fault_ == InjectedFault::kUnskippedExpert)
        std::ranges::replace(plan.experts, kSkippedExpert, 0);
      call.plan = &plan;
      NC_RETURN_IF_ERROR(delegate_->Mlp(banks, {call}));
    }
    return absl::OkStatus();
  }

 private:
  static void RoundTiesAway(const reference::FloatView& input, Quantized& tensor) {
    const reference::Codebook& elements = GetElementCodebook(tensor.layout.format());
    for (int64_t i = 0; i < tensor.layout.grid().element_count(); ++i) {
      const double scaled = input[i] / tensor.scales.value(tensor.scale_index(i));
      tensor.set_code(i, elements.EncodeClamped(std::nextafter(scaled, 2 * scaled)));
    }
  }

  void SwapNibbles(Quantized& tensor) const {
    if (fault_ != InjectedFault::kSwappedNibbles) return;
    for (uint8_t& byte : tensor.codes) byte = byte << 4 | byte >> 4;
  }

  Quantized CorruptInput(const Layout& layout, const Planes& planes) const {
    Quantized tensor = CopyPlanes(layout, planes);
    SwapNibbles(tensor);
    if (fault_ == InjectedFault::kAcceptedNanCode) std::ranges::replace(tensor.codes, 0xFF, 0);
    const Grid& grid = layout.grid();
    if (fault_ == InjectedFault::kWrongPartialBlockScale && grid.scale_cols() > 1 &&
        grid.cols % grid.block.cols != 0) {
      tensor.scales.set_bits(grid.scale_count() - 1, tensor.scales.bits(grid.scale_count() - 2));
    }
    return tensor;
  }

  InjectedFault fault_;
  std::unique_ptr<Backend> delegate_ = MakeCpuBackend().value();
};

// Runs the cases that match `filter` and returns their combined result.
CaseResult RunCases(InjectedFault fault, const std::string& filter,
                    const ClientOptions& options = {}) {
  const TestServer server(std::make_shared<FaultyBackend>(fault));
  ServerImplementation implementation(server.Connect(options));
  CaseResult total;
  for (const Case& test_case : SelectCases(MakeServerCases(server.address()), {filter})) {
    const CaseResult result = RunCase(test_case, implementation, 0);
    if (total.failure.empty()) total.failure = result.failure;
    total.mismatches += result.mismatches;
    total.calls += result.calls;
  }
  EXPECT_GT(total.calls, 0);
  EXPECT_EQ(server.usage().bank_bytes, 0) << "the cases did not drop all of their banks";
  return total;
}

// Also checks that the same cases pass without the fault.
CaseResult RunWithFault(InjectedFault fault, const std::string& filter) {
  EXPECT_EQ(RunCases(InjectedFault::kNone, filter).failure, "");
  return RunCases(fault, filter);
}

TEST(FaultInjection, DetectsTiesRoundedAway) {
  EXPECT_THAT(RunWithFault(InjectedFault::kTiesAway, "known/fp4_planar/ties").failure,
              ContainsRegex(R"(code 1 is 0x01 \(0.5\), expected 0x00 \(0\) for the input .*0.25)"));
  const MismatchCounts mismatches =
      RunWithFault(InjectedFault::kTiesAway, "quantize/block_fp8/boundaries").mismatches;
  EXPECT_GT(mismatches.codes, 0);
  EXPECT_EQ(mismatches.scales + mismatches.zero_signs + mismatches.values, 0);
}

TEST(FaultInjection, DetectsSwappedNibbles) {
  EXPECT_THAT(RunWithFault(InjectedFault::kSwappedNibbles, "known/fp4_planar/nibble_order").failure,
              ContainsRegex(R"(code 0 is 0x07 \(6\), expected 0x01 \(0.5\))"));
  EXPECT_GT(
      RunWithFault(InjectedFault::kSwappedNibbles, "dequantize/nvfp4/random").mismatches.values, 0);
  EXPECT_GT(
      RunWithFault(InjectedFault::kSwappedNibbles, "linear/fp4_planar/fixture").mismatches.values,
      0);
}

TEST(FaultInjection, DetectsWrongScaleInPartialBlock) {
  EXPECT_GT(RunWithFault(InjectedFault::kWrongPartialBlockScale, "shape/block_fp8/tails")
                .mismatches.values,
            0);
  EXPECT_GT(RunWithFault(InjectedFault::kWrongPartialBlockScale, "linear/block_fp8/blocks")
                .mismatches.values,
            0);
}

TEST(FaultInjection, DetectsLostNegativeZero) {
  const CaseResult result =
      RunWithFault(InjectedFault::kLostNegativeZero, "known/fp4_planar/all_codes");
  EXPECT_THAT(result.failure, ContainsRegex(R"(element 8 is 0x00000000 \(0\), expected 0x8000)"));
  EXPECT_EQ(result.mismatches, MismatchCounts{.zero_signs = 1});
}

TEST(FaultInjection, DetectsAcceptedNanCode) {
  EXPECT_THAT(
      RunWithFault(InjectedFault::kAcceptedNanCode, "admission/block_fp8/reserved_codes").failure,
      ContainsRegex("got OK, expected INVALID_ARGUMENT"));
}

TEST(FaultInjection, DetectsBatchDependentSum) {
  const CaseResult result =
      RunWithFault(InjectedFault::kBatchDependentSum, "linear/mxfp8/batch_mates");
  EXPECT_THAT(result.failure, ContainsRegex("row 0 differs from its unbatched result"));
  EXPECT_EQ(result.mismatches, MismatchCounts{});
}

TEST(FaultInjection, DetectsApproximateGelu) {
  EXPECT_GT(RunWithFault(InjectedFault::kApproximateGelu, "mlp/activation/gelu").mismatches.values,
            0);
}

TEST(FaultInjection, DetectsUnskippedExpert) {
  EXPECT_GT(RunWithFault(InjectedFault::kUnskippedExpert, "mlp/nvfp4/experts").mismatches.values,
            0);
}

TEST(ServerImplementation, FailsFastAfterServerIsUnavailable) {
  TestServer server(MakeCpuBackend().value());
  ServerImplementation implementation(server.Connect({.connect_timeout = absl::Milliseconds(100)}));
  server.Stop();
  const Case test_case = SelectCases(MakeNumericCases(), {"cast/bitcast"}).at(0);
  EXPECT_THAT(conformance::RunCase(test_case, implementation, 0).failure,
              ContainsRegex("UNAVAILABLE"));
  server.Start();
  EXPECT_THAT(conformance::RunCase(test_case, implementation, 0).failure,
              ContainsRegex("UNAVAILABLE"));
}

TEST(ServerImplementation, PassesWithSmallChunks) {
  for (const char* filter :
       {"shape/*/stacks", "shape/hif8/blocks", "quantize/*/scales_only", "admission/*/first_fault",
        "linear/nvfp4/experts", "mlp/nvfp4/experts"}) {
    EXPECT_EQ(RunCases(InjectedFault::kNone, filter, {.piece_bytes = 2000}).failure, "") << filter;
  }
}

}  // namespace
}  // namespace narrowcast::conformance

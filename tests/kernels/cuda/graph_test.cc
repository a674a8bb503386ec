// Tests queue calls that are captured in CUDA graphs. Runs on the emulation and on a real GPU.
#include <gmock/gmock.h>

#include <deque>

#include "absl/functional/function_ref.h"
#include "tests/kernels/cuda/queue_fixture.h"

namespace narrowcast {
namespace {

class CudaGraphs : public QueueTest {
 protected:
  void TearDown() override {
    for (cudaGraphExec_t graph : graphs_) cudaGraphExecDestroy(graph);
    QueueTest::TearDown();
  }

  cudaGraphExec_t CaptureGraph(absl::FunctionRef<absl::Status()> enqueue) {
    EXPECT_EQ(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal), cudaSuccess);
    EXPECT_EQ(enqueue(), absl::OkStatus());
    cudaGraph_t graph = nullptr;
    EXPECT_EQ(cudaStreamEndCapture(stream_, &graph), cudaSuccess);
    EXPECT_EQ(cudaGraphInstantiate(&graphs_.emplace_back(), graph, 0), cudaSuccess);
    cudaGraphDestroy(graph);
    return graphs_.back();
  }

  std::vector<cudaGraphExec_t> graphs_;
};

INSTANTIATE_TEST_SUITE_P(, CudaGraphs, GetLinearKernels(), ::testing::PrintToStringParamName());

// Each graph needs row tables and scratch memory, and the second needs more than the first.
TEST_P(CudaGraphs, ReplaysExpertLinearAfterOtherCalls) {
  const QuantizedBuffers weights =
      QuantizeWithReference(MakeRandomDense(Dtype::kF32, {3, 20, 128}), kFormats[1]);
  const auto bank = backend_->Load(weights.layout, weights.planes()).value();
  struct Replay {
    cudaGraphExec_t graph;
    uint8_t* output;
    Bytes expected;
  };
  std::vector<Replay> replays;
  for (const std::vector<int32_t>& experts :
       {std::vector{2, 0}, std::vector{1, 2, 0, 0, 1, 2, 2, 1, 0}}) {
    const int64_t row_count = std::ssize(experts);
    const DenseTensor activations = MakeRandomDense(Dtype::kF32, {row_count, 128}, -1, 1, 5);
    const LinearSettings settings = {
        .experts = MakeSpec(Dtype::kI32, {row_count, 1}),
        .expert_data = reinterpret_cast<const uint8_t*>(experts.data())};
    const Bytes expected = RunCheckedLinear(*backend_, weights, activations, settings);
    const LinearPlan plan = PlanLinear(activations.spec, weights.layout, settings).value();
    uint8_t* input = Upload(Bytes(activations.bytes.size()));
    const LinearCall call = {&plan, input, nullptr, Upload(Bytes(expected.size()))};
    cudaGraphExec_t graph = CaptureGraph([&] { return queue_->Linear(*bank, {call}); });
    ASSERT_EQ(queue_->Linear(*bank, {call}), absl::OkStatus());
    Overwrite(input, activations.bytes);
    replays.push_back({graph, call.output, expected});
  }
  for (int round = 0; round < 2; ++round) {
    for (const Replay& replay : replays) {
      Overwrite(replay.output, Bytes(replay.expected.size()));
      ASSERT_EQ(cudaGraphLaunch(replay.graph, stream_), cudaSuccess);
      EXPECT_EQ(Download(replay.output, replay.expected.size()), replay.expected);
    }
  }
}

// The calls differ in dtype, and each has a row whose experts are all skipped.
TEST_P(CudaGraphs, ReplaysBatchedMlpWithBitsOfSeparateCalls) {
  const auto load_bank = [&](const Shape& shape) {
    const QuantizedBuffers weights =
        QuantizeWithReference(MakeRandomDense(Dtype::kF32, shape, -6, -3), kFormats[1]);
    return backend_->Load(weights.layout, weights.planes()).value();
  };
  const auto gate_up = load_bank({3, 128, 64});
  const auto down = load_bank({3, 20, 64});
  const Projections<const Bank*> banks = {.up = gate_up.get(), .down = down.get()};
  const std::vector<int32_t> experts = {2, 0, 1, kSkippedExpert, kSkippedExpert, kSkippedExpert};
  const MlpSettings settings = {.experts = MakeSpec(Dtype::kI32, {3, 2}),
                                .expert_data = reinterpret_cast<const uint8_t*>(experts.data())};
  std::deque<MlpPlan> plans;
  std::vector<MlpCall> calls;
  std::vector<Bytes> expected;
  for (const Dtype dtype : kDenseDtypes) {
    const DenseTensor input = MakeRandomDense(dtype, {3, 64}, -1, 1);
    const MlpPlan& plan = plans.emplace_back(
        PlanMlp(input.spec, {.gate_up = &gate_up->layout(), .down = &down->layout()}, settings)
            .value());
    Bytes& output = expected.emplace_back(plan.output.bytes());
    ASSERT_EQ(backend_->Mlp(banks, {{&plan, input.bytes.data(), nullptr, {}, output.data()}}),
              absl::OkStatus());
    ASSERT_NE(output, Bytes(output.size()));
    calls.push_back({&plan, Upload(input.bytes), nullptr, {}, Upload(Bytes(output.size(), 0xFF))});
  }
  cudaGraphExec_t graph = CaptureGraph([&] { return queue_->Mlp(banks, calls); });
  ASSERT_EQ(cudaGraphLaunch(graph, stream_), cudaSuccess);
  for (size_t i = 0; i < calls.size(); ++i) {
    EXPECT_EQ(Download(calls[i].output, expected[i].size()), expected[i]);
  }
}

// A wgmma launch may start before the previous one ends, but must not read its output early.
TEST_P(CudaGraphs, ChainedLinearCallsReadCompletedOutputs) {
  constexpr int kCallCount = 6;
  const QuantizedBuffers weights =
      QuantizeWithReference(MakeRandomDense(Dtype::kF32, {256, 256}, -6, -3), kFormats[1]);
  const auto bank = backend_->Load(weights.layout, weights.planes()).value();
  const DenseTensor input = MakeRandomDense(Dtype::kBf16, {3, 256});
  const LinearPlan plan = PlanLinear(input.spec, weights.layout).value();
  Bytes expected = input.bytes;
  std::vector<uint8_t*> buffers = {Upload(input.bytes)};
  for (int i = 0; i < kCallCount; ++i) {
    const Bytes previous = expected;
    ASSERT_EQ(backend_->Linear(*bank, {{&plan, previous.data(), nullptr, expected.data()}}),
              absl::OkStatus());
    buffers.push_back(Upload(Bytes(expected.size())));
  }
  const auto enqueue_chain = [&] {
    absl::Status status;
    for (int i = 0; i < kCallCount; ++i) {
      status.Update(queue_->Linear(*bank, {{&plan, buffers[i], nullptr, buffers[i + 1]}}));
    }
    return status;
  };
  ASSERT_EQ(enqueue_chain(), absl::OkStatus());
  EXPECT_EQ(Download(buffers.back(), expected.size()), expected);
  cudaGraphExec_t graph = CaptureGraph(enqueue_chain);
  for (int i = 1; i <= kCallCount; ++i) Overwrite(buffers[i], Bytes(expected.size()));
  ASSERT_EQ(cudaGraphLaunch(graph, stream_), cudaSuccess);
  EXPECT_EQ(Download(buffers.back(), expected.size()), expected);
}

TEST_P(CudaGraphs, ReportsElementErrorOfEachReplayOnce) {
  std::vector<float> values = MakeRandomFloats(64, -2, 2, 1);
  const DenseTensor valid = MakeDense(Dtype::kF32, {2, 32}, values);
  values[37] = INFINITY;
  const DenseTensor invalid = MakeDense(Dtype::kF32, {2, 32}, values);
  const QuantizedBuffers expected = QuantizeWithReference(valid, kFormats[4]);
  uint8_t* input = Upload(valid.bytes);
  const MutablePlanes planes = {Upload(Bytes(32)), Upload(Bytes(4)), Upload(Bytes(4))};
  const QuantizePlan plan = PlanQuantize(valid.spec, kFormats[4].name).value();
  cudaGraphExec_t graph = CaptureGraph([&] { return queue_->Quantize(plan, input, planes); });

  for (int round = 0; round < 2; ++round) {
    for (const DenseTensor* tensor : {&invalid, &valid}) {
      Overwrite(input, tensor->bytes);
      ASSERT_EQ(cudaGraphLaunch(graph, stream_), cudaSuccess);
    }
    EXPECT_THAT(queue_->Finish().message(), ::testing::HasSubstr("index 37"));
    ASSERT_EQ(cudaGraphLaunch(graph, stream_), cudaSuccess);
    EXPECT_EQ(queue_->Finish(), absl::OkStatus());
    EXPECT_EQ(Download(planes.codes, expected.codes.size()), expected.codes);
  }
}

TEST_P(CudaGraphs, RejectsBlockingCallsWithoutInvalidatingCapture) {
  const Layout layout = Layout::Create("mxfp8", {1, 32}).value();
  const Planes planes = {Upload(Bytes(32)), Upload(Bytes(1))};
  CaptureGraph([&] {
    EXPECT_TRUE(absl::IsFailedPrecondition(queue_->Finish()));
    EXPECT_TRUE(absl::IsFailedPrecondition(queue_->Load(layout, planes).status()));
    EXPECT_TRUE(absl::IsFailedPrecondition(backend_->OpenQueue(stream_).status()));
    return absl::OkStatus();
  });
  EXPECT_EQ(queue_->Finish(), absl::OkStatus());
}

TEST_P(CudaGraphs, RejectsMoreCapturedCodecCallsThanLimit) {
  const CastPlan plan = PlanCast(MakeSpec(Dtype::kF32, {4}), Dtype::kE4m3).value();
  const uint8_t* input = Upload(Bytes(16));
  uint8_t* output = Upload(Bytes(4));
  CaptureGraph([&] {
    absl::Status status;
    for (int i = 0; i < 4096; ++i) status.Update(queue_->Cast(plan, input, output));
    EXPECT_TRUE(absl::IsResourceExhausted(queue_->Cast(plan, input, output)));
    return status;
  });
}

}  // namespace
}  // namespace narrowcast

// Tests how the CPU backend groups the terms of Mlp. Conformance tests the arithmetic.
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <deque>
#include <vector>

#include "narrowcast/cancellation_scope.h"
#include "narrowcast/conformance/test_data.h"
#include "narrowcast/cpu_backend.h"

namespace narrowcast::conformance {
namespace {

constexpr int64_t kExpertCount = 5;

struct MlpInputs {
  Tensor activations;
  Tensor experts;
  Tensor routing_weights;
};

// Expert indices are drawn from kSkippedExpert to kExpertCount - 1.
MlpInputs MakeMlpInputs(Random& random, Dtype dtype, int64_t rows, int64_t cols, int64_t top_k) {
  Tensor experts = Tensor::MakeZeros(Dtype::kI32, {rows, top_k});
  for (int64_t i = 0; i < rows * top_k; ++i) {
    experts.set_bits(i, static_cast<uint32_t>(random.NextBelow(kExpertCount + 1) - 1));
  }
  return {MakeRandomTensor(random, dtype, {rows, cols}), std::move(experts),
          MakeRandomTensor(random, Dtype::kF32, {rows, top_k})};
}

Tensor SliceRows(const Tensor& tensor, int64_t first, int64_t count) {
  Tensor slice = Tensor::MakeZeros(tensor.dtype(), {count, tensor.spec.shape()[1]});
  const int64_t row_bytes = tensor.spec.bytes() / tensor.spec.shape()[0];
  std::copy_n(tensor.bytes.data() + first * row_bytes, count * row_bytes, slice.bytes.data());
  return slice;
}

// A backend with seeded expert banks.
class ExpertLayer {
 public:
  ExpertLayer(const CpuOptions& options, const Format& format, GateLayout gate_layout,
              int64_t hidden, int64_t intermediate)
      : backend_(*MakeCpuBackend(options)), gate_layout_(gate_layout) {
    Random random(1, "weights");
    const auto load_bank = [&](int64_t rows, int64_t cols) {
      const Quantized weights = MakeRandomPlanes(random, format, {kExpertCount, rows, cols});
      return *backend_->Load(weights.layout, weights.planes());
    };
    if (gate_layout == GateLayout::kSeparate) banks_.gate = load_bank(intermediate, hidden);
    banks_.up = load_bank((is_fused() ? 2 : 1) * intermediate, hidden);
    banks_.down = load_bank(hidden, intermediate);
  }

  // Runs the inputs as one batch, and returns their f32 outputs.
  std::vector<Tensor> RunBatch(absl::Span<const MlpInputs> batch) const {
    MlpLayouts layouts{.gate = banks_.gate ? &banks_.gate->layout() : nullptr,
                       .down = &banks_.down->layout()};
    (is_fused() ? layouts.gate_up : layouts.up) = &banks_.up->layout();
    std::deque<MlpPlan> plans;
    std::vector<Tensor> outputs;
    std::vector<MlpCall> calls;
    outputs.reserve(batch.size());
    for (const auto& [activations, experts, routing_weights] : batch) {
      const MlpPlan& plan =
          plans.emplace_back(*PlanMlp(activations.spec, layouts,
                                      {.interleaved = gate_layout_ == GateLayout::kInterleaved,
                                       .output = Dtype::kF32,
                                       .experts = experts.spec,
                                       .expert_data = experts.bytes.data(),
                                       .routing_weights = routing_weights.spec}));
      Tensor& output = outputs.emplace_back(Tensor::MakeZeros(Dtype::kF32, plan.output.shape()));
      std::ranges::fill(output.bytes, 0xFF);
      calls.push_back(
          {&plan, activations.bytes.data(), routing_weights.bytes.data(), {}, output.bytes.data()});
    }
    EXPECT_EQ(backend_->Mlp({banks_.gate.get(), banks_.up.get(), banks_.down.get()}, calls),
              absl::OkStatus());
    return outputs;
  }

  Tensor RunRow(const MlpInputs& inputs, int64_t row) const {
    return RunBatch({{SliceRows(inputs.activations, row, 1), SliceRows(inputs.experts, row, 1),
                      SliceRows(inputs.routing_weights, row, 1)}})[0];
  }

 private:
  bool is_fused() const {
    return gate_layout_ == GateLayout::kConcatenated || gate_layout_ == GateLayout::kInterleaved;
  }

  std::unique_ptr<Backend> backend_;
  GateLayout gate_layout_;
  Projections<std::unique_ptr<Bank>> banks_;
};

using CpuMlpLevelTest = testing::TestWithParam<std::string>;

TEST_P(CpuMlpLevelTest, IsInvariantToBatchAndThreadCount) {
  Random random(1, "batch");
  int layout_index = 0;
  for (const Format& format : kFormats) {
    const auto gate_layout = static_cast<GateLayout>(layout_index++ % 4);
    const int64_t hidden = RoundUpColumns(format, 150);
    const int64_t intermediate = RoundUpColumns(format, 275);
    const ExpertLayer serial({1, GetParam()}, format, gate_layout, hidden, intermediate);
    const ExpertLayer batched({3, GetParam()}, format, gate_layout, hidden, intermediate);
    const std::vector<MlpInputs> batch = {MakeMlpInputs(random, Dtype::kBf16, 40, hidden, 3),
                                          MakeMlpInputs(random, Dtype::kF32, 0, hidden, 2),
                                          MakeMlpInputs(random, Dtype::kF16, 9, hidden, 1),
                                          MakeMlpInputs(random, Dtype::kF32, 3, hidden, 7)};
    const std::vector<Tensor> outputs = batched.RunBatch(batch);
    for (size_t i = 0; i < batch.size(); ++i) {
      for (int64_t row = 0; row < outputs[i].spec.shape()[0]; ++row) {
        ASSERT_EQ(SliceRows(outputs[i], row, 1).bytes, serial.RunRow(batch[i], row).bytes)
            << format.name << ", call " << i << ", row " << row;
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, CpuMlpLevelTest, testing::ValuesIn(ListCpuLevels()),
                         [](const auto& info) { return info.param; });

TEST(CpuMlp, RowsMatchAcrossGroups) {
  Random random(1, "groups");
  const ExpertLayer layer({}, kFormats[0], GateLayout::kSeparate, 6, 3);
  const MlpInputs inputs = MakeMlpInputs(random, Dtype::kBf16, 40000, 6, 3);
  const Tensor output = layer.RunBatch({inputs})[0];
  for (int64_t row = 0; row < 40000; row += 97) {
    ASSERT_EQ(SliceRows(output, row, 1).bytes, layer.RunRow(inputs, row).bytes) << row;
  }
}

TEST(CpuMlp, SumsInOrderWhenOneRowSpansGroups) {
  constexpr int64_t kTopK = 90000;
  constexpr int64_t kCols = 6;
  Random random(1, "spanning");
  const ExpertLayer layer({}, kFormats[0], GateLayout::kConcatenated, kCols, 3);
  const MlpInputs inputs = MakeMlpInputs(random, Dtype::kF32, 2, kCols, kTopK);
  const Tensor output = layer.RunBatch({inputs})[0];
  for (int64_t row = 0; row < 2; ++row) {
    std::vector<Tensor> terms;
    for (int expert = 0; expert < kExpertCount; ++expert) {
      Tensor index = Tensor::MakeZeros(Dtype::kI32, {1, 1});
      index.set_bits(0, expert);
      terms.push_back(layer.RunBatch({{SliceRows(inputs.activations, row, 1), index,
                                       Tensor::FromValues(Dtype::kF32, {1, 1}, {1})}})[0]);
    }
    for (int64_t col = 0; col < kCols; ++col) {
      float expected = 0;
      for (int64_t i = row * kTopK; i < (row + 1) * kTopK; ++i) {
        const auto expert = static_cast<int32_t>(inputs.experts.bits(i));
        if (expert == kSkippedExpert) continue;
        expected += static_cast<float>(inputs.routing_weights.value(i)) *
                    static_cast<float>(terms[expert].value(col));
      }
      EXPECT_NE(expected, 0);
      EXPECT_EQ(output.value(row * kCols + col), expected);
    }
  }
}

TEST(CpuMlp, SkippedExpertsIgnoreNanInputs) {
  const ExpertLayer layer({}, kFormats[0], GateLayout::kNone, 2, 3);
  MlpInputs inputs = {Tensor::FromValues(Dtype::kF32, {1, 2}, {NAN, 1}),
                      Tensor::MakeZeros(Dtype::kI32, {1, 1}),
                      Tensor::FromValues(Dtype::kF32, {1, 1}, {NAN})};
  inputs.experts.set_bits(0, static_cast<uint32_t>(kSkippedExpert));
  EXPECT_EQ(layer.RunRow(inputs, 0).bytes, Tensor::MakeZeros(Dtype::kF32, {1, 2}).bytes);
}

TEST(CpuMlp, CancelledCallWritesNoOutput) {
  Random random(1, "cancelled");
  const ExpertLayer layer({}, kFormats[0], GateLayout::kSeparate, 64, 64);
  const std::atomic<bool> cancelled = true;
  const CancellationScope scope(&cancelled);
  const Tensor output = layer.RunBatch({MakeMlpInputs(random, Dtype::kF32, 9, 64, 2)})[0];
  EXPECT_EQ(std::ranges::count(output.bytes, 0xFF), std::ssize(output.bytes));
}

}  // namespace
}  // namespace narrowcast::conformance

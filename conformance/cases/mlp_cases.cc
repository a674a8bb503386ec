// Cases for Mlp: gate layouts, activations, routing and batch invariance.
#include <algorithm>
#include <cmath>
#include <functional>
#include <optional>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "cases.h"

namespace narrowcast::conformance {
namespace {

constexpr GateLayout kGateLayouts[] = {GateLayout::kConcatenated, GateLayout::kInterleaved,
                                       GateLayout::kSeparate, GateLayout::kNone};

// The parameters of gpt-oss, which the inputs of these cases exceed on both sides.
constexpr Activation kClampedSilu = {ActivationKind::kSilu, 1.702F, 1, 7};

struct MlpShape {
  Shape stack;  // Empty, or the expert count.
  int64_t cols;
  int64_t hidden;
  int64_t outputs;
};

// Returns weights that map inputs near 1 to outputs near 1.
Quantized MakeProjection(Random& random, const Format& format, Shape shape, int64_t rows,
                         int64_t cols) {
  shape.insert(shape.end(), {rows, cols});
  return Quantized::FromTensor(MakeRandomTensor(random, Dtype::kF32, shape, 1 / std::sqrt(cols)),
                               format);
}

MlpBlock MakeRandomBlock(Random& random, const Format& format, GateLayout gate_layout,
                         const MlpShape& shape) {
  MlpBlock block = {gate_layout};
  if (gate_layout == GateLayout::kSeparate) {
    block.weights.gate = MakeProjection(random, format, shape.stack, shape.hidden, shape.cols);
  }
  block.weights.up = MakeProjection(random, format, shape.stack,
                                    (block.is_fused() ? 2 : 1) * shape.hidden, shape.cols);
  block.weights.down = MakeProjection(random, format, shape.stack, shape.outputs, shape.hidden);
  return block;
}

void AddRandomBiases(Random& random, MlpBlock& block) {
  const auto make_bias = [&](const std::optional<Quantized>& weights) -> std::optional<Tensor> {
    if (!weights) return std::nullopt;
    const Shape& shape = weights->layout.shape();
    return MakeRandomTensor(random, random.PickItem(kDenseDtypes),
                            Shape(shape.begin(), shape.end() - 1));
  };
  block.biases = {make_bias(block.weights.gate), make_bias(block.weights.up),
                  make_bias(block.weights.down)};
}

// The result includes kSkippedExpert.
Tensor MakeRandomRouting(Random& random, Dtype dtype, ShapeView shape, int64_t expert_count) {
  Tensor experts = Tensor::MakeZeros(dtype, shape);
  for (int64_t i = 0; i < experts.size(); ++i) {
    experts.set_bits(i, random.NextBelow(expert_count + 1) - 1);
  }
  return experts;
}

void TestMlpGateLayouts(CaseContext& context, const Format& format) {
  Random& random = context.random();
  const MlpShape shape = {{}, RoundUpColumns(format, 45), RoundUpColumns(format, 71), 37};
  for (const GateLayout gate_layout : kGateLayouts) {
    MlpBlock block = MakeRandomBlock(random, format, gate_layout, shape);
    context.Mlp(MakeRandomTensor(random, random.PickItem(kDenseDtypes), {shape.cols}), block);
    AddRandomBiases(random, block);
    block.activation.kind = static_cast<ActivationKind>(random.NextBelow(kActivationNames.size()));
    context.Mlp(MakeRandomTensor(random, random.PickItem(kDenseDtypes), {2, 3, shape.cols}), block,
                {.output = random.PickItem(kDenseDtypes)});
  }
}

void TestMlpExperts(CaseContext& context, const Format& format) {
  Random& random = context.random();
  const MlpShape shape = {{5}, RoundUpColumns(format, 40), RoundUpColumns(format, 24), 20};
  MlpBlock block = MakeRandomBlock(random, format, random.PickItem(kGateLayouts), shape);
  const auto check_mlp = [&](Shape batch_shape, ShapeView expert_shape, bool has_weights) {
    batch_shape.push_back(shape.cols);
    const Tensor activations = MakeRandomTensor(random, random.PickItem(kDenseDtypes), batch_shape);
    const Dtype index_dtype = random.NextBelow(2) == 0 ? Dtype::kI32 : Dtype::kI64;
    const Tensor experts = MakeRandomRouting(random, index_dtype, expert_shape, shape.stack[0]);
    const Tensor weights = MakeRandomTensor(random, random.PickItem(kDenseDtypes), expert_shape);
    context.Mlp(activations, block, {Dtype::kF32, &experts, has_weights ? &weights : nullptr});
  };
  check_mlp({1}, {1, 8}, true);
  check_mlp({2, 3}, {6, 2}, false);
  check_mlp({0}, {0, 2}, true);
  check_mlp({3}, {3, 0}, true);
  AddRandomBiases(random, block);
  check_mlp({2, 3}, {2, 3, 3}, true);
  check_mlp({29}, {29, 1}, true);
}

// A skipped expert contributes nothing, even if its row or its routing weight is not finite.
void TestMlpSkippedExperts(CaseContext& context) {
  Random& random = context.random();
  MlpBlock block =
      MakeRandomBlock(random, GetFormat("nvfp4"), GateLayout::kConcatenated, {{2}, 32, 32, 8});
  AddRandomBiases(random, block);
  constexpr auto kSkipped = static_cast<uint64_t>(kSkippedExpert);
  const Tensor experts = Tensor::FromBits(Dtype::kI64, {2, 2}, {kSkipped, kSkipped, kSkipped, 1});
  Tensor weights = MakeRandomTensor(random, Dtype::kF32, {2, 2});
  weights.set_value(2, NAN);
  Tensor activations = MakeRandomTensor(random, Dtype::kF32, {2, 32});
  activations.set_value(0, INFINITY);
  const Tensor output = context.Mlp(activations, block, {Dtype::kF32, &experts, &weights});
  if (context.is_selected(CallKind::kMlp)) context.ExpectBits("output", output, {0, 0, 0, 0});
}

// Returns `rows` x 32 weights whose row i selects column i modulo 32, or the next one after row 31.
Quantized MakeSelectionWeights(int64_t rows) {
  Tensor weights = Tensor::MakeZeros(Dtype::kF32, {rows, 32});
  for (int64_t i = 0; i < rows; ++i) weights.set_value(32 * i + (i + i / 32) % 32, 1);
  return Quantized::FromTensor(weights, GetFormat("mxfp8"));
}

// Each sum has one term, so the bounds are those of the activation and of its rounding.
void TestMlpActivation(CaseContext& context, const Activation& activation) {
  for (const Dtype dtype : kDenseDtypes) {
    Tensor activations = MakeRandomTensor(context.random(), dtype, {16, 32}, 4, 3);
    for (int64_t i = 0; i < 32; ++i) {
      activations.set_value(i, std::ldexp(i % 2 == 0 ? 1.3 : -1.3, static_cast<int>(i / 2) - 8));
    }
    MlpBlock block = {GateLayout::kConcatenated, activation};
    block.weights = {.up = MakeSelectionWeights(64), .down = MakeSelectionWeights(32)};
    context.Mlp(activations, block, {.output = Dtype::kF32});
    block.gate_layout = GateLayout::kNone;
    block.activation.up_offset = 0;
    block.weights.up = block.weights.down;
    context.Mlp(activations, block, {.output = Dtype::kF32});
  }
}

void TestMlpMixedFormats(CaseContext& context) {
  Random& random = context.random();
  for (size_t i = 0; i < kFormats.size(); ++i) {
    const auto make_projection = [&](size_t offset, int64_t rows, int64_t cols) {
      return MakeProjection(random, kFormats[(i + offset) % kFormats.size()], {}, rows, cols);
    };
    MlpBlock block = {GateLayout::kSeparate};
    block.weights = {make_projection(0, 64, 32), make_projection(1, 64, 32),
                     make_projection(2, 9, 64)};
    context.Mlp(MakeRandomTensor(random, random.PickItem(kDenseDtypes), {3, 32}), block);
  }
}

// Checks that a row has the same output bits alone and in batches that include a NaN.
void TestMlpBatchInvariance(CaseContext& context, const Format& format) {
  Random& random = context.random();
  for (const Shape& stack : {Shape{}, Shape{3}}) {
    const MlpShape shape = {stack, RoundUpColumns(format, 140), RoundUpColumns(format, 24), 12};
    const MlpBlock block = MakeRandomBlock(random, format, random.PickItem(kGateLayouts), shape);
    constexpr int64_t kRows = 70;
    Tensor batch = MakeRandomTensor(random, random.PickItem(kDenseDtypes), {kRows, shape.cols});
    batch.set_value(0, NAN);
    const Tensor experts = MakeRandomRouting(random, Dtype::kI32, {kRows, 3}, 3);
    const Tensor weights = MakeRandomTensor(random, Dtype::kF32, {kRows, 3});
    const auto run_last_rows = [&](int64_t rows) {
      const auto slice = [&](const Tensor& tensor) {
        Tensor result = Tensor::MakeZeros(tensor.dtype(), {rows, tensor.spec.shape().back()});
        std::copy(tensor.bytes.end() - result.spec.bytes(), tensor.bytes.end(),
                  result.bytes.begin());
        return result;
      };
      const Tensor row_experts = slice(experts);
      const Tensor row_weights = slice(weights);
      return context.Mlp(slice(batch), block,
                         stack.empty() ? MlpCaseOptions{Dtype::kF32}
                                       : MlpCaseOptions{Dtype::kF32, &row_experts, &row_weights});
    };
    const Tensor unbatched = run_last_rows(1);
    for (const int64_t rows : {int64_t{2}, int64_t{11}, kRows}) {
      context.ExpectBits(
          absl::StrFormat("row %d differs from its unbatched result: output", rows - 1),
          run_last_rows(rows), unbatched.ToBits(), (rows - 1) * shape.outputs);
    }
  }
}

}  // namespace

void AddMlpCases(Cases& cases) {
  for (size_t i = 0; i < kActivationNames.size(); ++i) {
    cases.push_back(
        {absl::StrCat("mlp/activation/", kActivationNames[i]),
         std::bind_back(TestMlpActivation, Activation{static_cast<ActivationKind>(i)})});
  }
  cases.push_back({"mlp/activation/clamped_silu", std::bind_back(TestMlpActivation, kClampedSilu)});
  cases.push_back({"mlp/mixed_formats", TestMlpMixedFormats});
  cases.push_back({"mlp/skipped_experts", TestMlpSkippedExperts});
  AddForFormats(cases, "mlp", "gate_layouts", TestMlpGateLayouts);
  AddForFormats(cases, "mlp", "experts", TestMlpExperts);
  AddForFormats(cases, "mlp", "batch_invariance", TestMlpBatchInvariance);
}

}  // namespace narrowcast::conformance

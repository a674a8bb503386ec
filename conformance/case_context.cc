#include "narrowcast/conformance/case_context.h"

#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "narrowcast/fault.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::conformance {
namespace {

// Outputs are initialized to this byte so that an unwritten byte causes a mismatch.
constexpr uint8_t kSentinelByte = 0xA5;

Tensor MakeOutput(const TensorSpec& spec) { return {spec, Bytes(spec.bytes(), kSentinelByte)}; }

std::string Describe(const TensorSpec& spec) {
  return absl::StrCat(ToString(spec.dtype()), " ", FormatShape(spec.shape()));
}

std::string Describe(const Layout& layout) {
  return absl::StrFormat("%s %s in %dx%d blocks", layout.format().name, FormatShape(layout.shape()),
                         layout.grid().block.rows, layout.grid().block.cols);
}

std::string Describe(const QuantizePlan& plan) {
  const Format& format = plan.layout.format();
  std::string text = absl::StrCat("Quantize ", ToString(plan.input), " to ", Describe(plan.layout));
  if (format.has_rule()) absl::StrAppend(&text, ", rule ", ToString(plan.rule));
  if (format.has_target()) absl::StrAppend(&text, ", target ", plan.target);
  if (plan.scales_only) text += ", scales only";
  if (plan.has_input_scales) text += ", input scales";
  if (plan.has_input_global_scales) text += ", input global scale";
  return text;
}

std::string Describe(const absl::Status& status) {
  if (status.ok()) return "OK";
  return absl::StrCat(absl::StatusCodeToString(status.code()), " ", Quote(status.message()));
}

bool ContainsIndex(std::string_view message, int64_t index) {
  const std::string expected = absl::StrCat("index ", index);
  const size_t offset = message.find(expected);
  if (offset == std::string_view::npos) return false;
  message.remove_prefix(offset + expected.size());
  return message.empty() || !absl::ascii_isdigit(message.front());
}

std::optional<double> DecodeFloat(Dtype dtype, uint64_t bits) {
  if (GetDtypeInfo(dtype).is_integer() || dtype == Dtype::kBool) return std::nullopt;
  return reference::FloatView(dtype, reinterpret_cast<const uint8_t*>(&bits))[0];
}

// Returns the bits and the value, such as "0x3B (1.375)".
std::string FormatElement(Dtype dtype, uint64_t bits) {
  std::string text = absl::StrFormat("0x%0*X", 2 * GetDtypeInfo(dtype).bytes, bits);
  if (const std::optional<double> value = DecodeFloat(dtype, bits)) {
    absl::StrAppendFormat(&text, " (%.*g)", dtype == Dtype::kF64 ? 17 : 9, *value);
  }
  return text;
}

// Counts mismatches and keeps a description of the first one.
struct MismatchRecorder {
  using Counter = int64_t MismatchCounts::*;

  void CompareElement(std::string_view label, int64_t index, Dtype dtype, uint64_t actual,
                      uint64_t expected, Counter counter, const Tensor* input) {
    if (actual == expected) return;
    const uint64_t sign = dtype == Dtype::kTf32 ? 1U << 31 : GetDtypeInfo(dtype).sign_bit();
    const bool is_zero_sign = counter != &MismatchCounts::scales && (actual ^ expected) == sign &&
                              DecodeFloat(dtype, actual) == 0 && DecodeFloat(dtype, expected) == 0;
    ++(is_zero_sign ? counts.zero_signs : counts.*counter);
    if (!message.empty()) return;
    message = absl::StrFormat("%s %d is %s, expected %s", label, index,
                              FormatElement(dtype, actual), FormatElement(dtype, expected));
    if (input == nullptr) return;
    message += " for the input " + FormatElement(input->dtype(), input->bits(index));
  }

  void CompareTensor(std::string_view label, const Tensor& actual, const Tensor& expected,
                     Counter counter = &MismatchCounts::scales, const Tensor* input = nullptr) {
    if (actual.bytes == expected.bytes) return;
    for (int64_t i = 0; i < expected.size(); ++i) {
      CompareElement(label, i, expected.dtype(), actual.bits(i), expected.bits(i), counter, input);
    }
  }

  MismatchCounts& counts;
  std::string message;
};

// Each overload adds to `mismatches` and returns a description of the first mismatch, or "".
std::string CompareOutputs(const Quantized& actual, const Quantized& expected, const Tensor& input,
                           MismatchCounts& mismatches) {
  MismatchRecorder recorder{mismatches};
  recorder.CompareTensor("global scale", actual.global_scales, expected.global_scales);
  recorder.CompareTensor("scale", actual.scales, expected.scales);
  if (actual.codes == expected.codes) return recorder.message;

  const Format& format = expected.layout.format();
  for (int64_t i = 0; i < input.size(); ++i) {
    if (actual.code(i) == expected.code(i)) continue;
    const int64_t scale = expected.scale_index(i);
    const int64_t matrix = expected.matrix_index(i);
    if (actual.scales.bits(scale) != expected.scales.bits(scale)) continue;
    if (format.has_global_scale() &&
        actual.global_scales.bits(matrix) != expected.global_scales.bits(matrix)) {
      continue;
    }
    recorder.CompareElement("code", i, format.element, actual.code(i), expected.code(i),
                            &MismatchCounts::codes, &input);
  }
  return recorder.message;
}

// `input` is null or has the same element count as `actual`.
std::string CompareOutputs(const Tensor& actual, const Tensor& expected, const Tensor* input,
                           MismatchCounts& mismatches) {
  MismatchRecorder recorder{mismatches};
  recorder.CompareTensor("element", actual, expected, &MismatchCounts::values, input);
  return recorder.message;
}

MlpPlan PlanBlock(const Tensor& activations, const MlpBlock& block, const MlpCaseOptions& options) {
  const auto get_layout = [](const std::optional<Quantized>& weights) {
    return weights ? &weights->layout : nullptr;
  };
  const auto get_spec = [](const Tensor& tensor) { return tensor.spec; };
  const bool is_fused = block.is_fused();
  MlpLayouts layouts = {.gate = get_layout(block.weights.gate),
                        .down = get_layout(block.weights.down)};
  (is_fused ? layouts.gate_up : layouts.up) = get_layout(block.weights.up);
  MlpSettings settings = {.interleaved = block.gate_layout == GateLayout::kInterleaved,
                          .output = options.output,
                          .gate_bias = block.biases.gate.transform(get_spec),
                          .down_bias = block.biases.down.transform(get_spec)};
  (is_fused ? settings.gate_up_bias : settings.up_bias) = block.biases.up.transform(get_spec);
  if (options.experts != nullptr) {
    settings.experts = options.experts->spec;
    settings.expert_data = options.experts->bytes.data();
  }
  if (options.routing_weights != nullptr) settings.routing_weights = options.routing_weights->spec;
  MlpPlan plan = PlanMlp(activations.spec, layouts, settings).value();
  plan.activation = block.activation;
  return plan;
}

}  // namespace

void CaseContext::BeginCall(std::string description) {
  ++result_.calls;
  current_call_ = std::move(description);
}

bool CaseContext::BeginSelectedCall(CallKind call, std::optional<Rule> rule,
                                    const absl::Status& expected, std::string description) {
  if (!is_selected(call, rule)) {
    if (expected.ok()) implementation_.SkipCall();
    return false;
  }
  BeginCall(std::move(description));
  return true;
}

void CaseContext::Fail(std::string_view message) {
  if (message.empty() || !result_.failure.empty()) return;
  result_.failure = absl::StrCat(current_call_, ": ", message);
}

void CaseContext::ExpectBits(std::string_view label, const Tensor& actual,
                             absl::Span<const uint64_t> expected, int64_t offset) {
  for (int64_t i = offset; i < offset + std::ssize(expected); ++i) {
    if (i >= actual.size()) return Fail(absl::StrFormat("%s %d is missing", label, i));
    if (actual.bits(i) == expected[i - offset]) continue;
    return Fail(absl::StrFormat("%s %d is %s, expected %s", label, i,
                                FormatElement(actual.dtype(), actual.bits(i)),
                                FormatElement(actual.dtype(), expected[i - offset])));
  }
}

bool CaseContext::CompareStatus(const absl::Status& actual, const absl::Status& expected,
                                ExpectedErrorIndex error_index) {
  if (FaultIndex(expected) != error_index) {
    Fail(absl::StrCat("the reference unexpectedly returned ", Describe(expected)));
    return false;
  }
  if (actual.ok() && expected.ok()) return true;
  const bool matches =
      implementation_.has_same_error_text()
          ? actual == expected
          : actual.code() == expected.code() && ContainsIndex(actual.message(), *error_index);
  if (!matches) Fail(absl::StrCat("got ", Describe(actual), ", expected ", Describe(expected)));
  return false;
}

Quantized CaseContext::Quantize(const Tensor& input, const Format& format,
                                const QuantizeSettings& settings, const Quantized* input_scales,
                                ExpectedErrorIndex error_index) {
  const QuantizePlan plan = PlanQuantize(input.spec, format.name, settings).value();
  Quantized expected(plan.layout, kSentinelByte);
  if (plan.has_input_scales) expected.scales = input_scales->scales;
  if (plan.has_input_global_scales) expected.global_scales = input_scales->global_scales;
  Quantized actual = expected;
  const uint8_t* data = input.bytes.data();
  const absl::Status status = reference::Quantize(plan, data, expected.planes());
  std::optional<Rule> rule;
  if (format.has_rule() && !plan.has_input_scales) rule = plan.rule;
  if (BeginSelectedCall(CallKind::kQuantize, rule, status, Describe(plan)) &&
      CompareStatus(implementation_.Quantize(plan, data, actual.planes()), status, error_index)) {
    Fail(CompareOutputs(actual, expected, input, result_.mismatches));
  }
  return expected;
}

Tensor CaseContext::Dequantize(const Quantized& input, Dtype dtype,
                               ExpectedErrorIndex error_index) {
  const DequantizePlan plan = PlanDequantize(input.layout, dtype).value();
  Tensor expected = MakeOutput(plan.output);
  Tensor actual = expected;
  const absl::Status status = reference::Dequantize(plan, input.planes(), expected.bytes.data());
  if (BeginSelectedCall(
          CallKind::kDequantize, {}, status,
          absl::StrCat("Dequantize ", Describe(input.layout), " to ", ToString(dtype))) &&
      CompareStatus(implementation_.Dequantize(plan, input.planes(), actual.bytes.data()), status,
                    error_index)) {
    Fail(CompareOutputs(actual, expected, nullptr, result_.mismatches));
  }
  return expected;
}

Tensor CaseContext::Cast(const Tensor& input, Dtype target, const CastSettings& settings,
                         ExpectedErrorIndex error_index) {
  const CastPlan plan = PlanCast(input.spec, target, settings).value();
  std::string description =
      absl::StrCat("Cast ", Describe(input.spec), " to ", ToString(target),
                   settings.bitcast ? ", bitcast" : "", ", overflow ", ToString(settings.overflow));
  Tensor expected = MakeOutput(plan.output);
  Tensor actual = expected;
  const absl::Status status = reference::Cast(plan, input.bytes.data(), expected.bytes.data());
  if (BeginSelectedCall(CallKind::kCast, {}, status, std::move(description)) &&
      CompareStatus(implementation_.Cast(plan, input.bytes.data(), actual.bytes.data()), status,
                    error_index)) {
    Fail(CompareOutputs(actual, expected, &input, result_.mismatches));
  }
  return expected;
}

LoadedWeights CaseContext::Load(const Quantized& weights, ExpectedErrorIndex error_index) {
  if (!is_selected(CallKind::kLinear)) return {&weights, nullptr};
  BeginCall(absl::StrCat("Load ", Describe(weights.layout)));
  absl::StatusOr<LinearFunction> loaded = implementation_.Load(weights.layout, weights.planes());
  const absl::Status expected = reference::ValidateWeights(weights.layout, weights.planes());
  if (!CompareStatus(loaded.status(), expected, error_index)) return {&weights, nullptr};
  return {&weights, *std::move(loaded)};
}

Tensor CaseContext::Linear(const Tensor& activations, const LoadedWeights& loaded,
                           const LinearCaseOptions& options) {
  const Quantized& weights = *loaded.weights;
  LinearSettings settings = {options.output};
  const uint8_t* bias = options.bias != nullptr ? options.bias->bytes.data() : nullptr;
  if (options.bias != nullptr) settings.bias = options.bias->spec;
  if (options.experts != nullptr) {
    settings.experts = options.experts->spec;
    settings.expert_data = options.experts->bytes.data();
  }
  const LinearPlan plan = PlanLinear(activations.spec, weights.layout, settings).value();
  Tensor actual = MakeOutput(plan.output);
  if (!is_selected(CallKind::kLinear)) implementation_.SkipCall();
  if (!loaded.run_linear) return actual;

  BeginCall(absl::StrCat("PlanarLinear ", Describe(activations.spec), " by ",
                         Describe(weights.layout), plan.bias ? " with a bias" : "", " to ",
                         Describe(plan.output)));
  const uint8_t* input = activations.bytes.data();
  const auto sums = reference::Linear(plan, weights.layout, weights.planes(), input, bias);
  if (CompareStatus(loaded.run_linear(plan, input, bias, actual.bytes.data()), sums.status(), {})) {
    CheckSums(*sums, actual, options.bound);
  }
  return actual;
}

Tensor CaseContext::Mlp(const Tensor& activations, const MlpBlock& block,
                        const MlpCaseOptions& options) {
  const auto get_projection = [](const std::optional<Quantized>& weights,
                                 const std::optional<Tensor>& bias) -> reference::Projection {
    if (!weights) return {};
    return {&weights->layout, weights->planes(), bias ? bias->bytes.data() : nullptr};
  };
  const reference::MlpInputs inputs = {
      {get_projection(block.weights.gate, block.biases.gate),
       get_projection(block.weights.up, block.biases.up),
       get_projection(block.weights.down, block.biases.down)},
      activations.bytes.data(),
      options.routing_weights != nullptr ? options.routing_weights->bytes.data() : nullptr};
  const MlpPlan plan = PlanBlock(activations, block, options);
  Tensor actual = MakeOutput(plan.output);
  const auto sums = reference::Mlp(plan, inputs);
  if (BeginSelectedCall(
          CallKind::kMlp, {}, sums.status(),
          absl::StrCat("Mlp ", Describe(activations.spec), " by ",
                       Describe(*inputs.projections.up.layout), ", ",
                       kActivationNames[std::to_underlying(block.activation.kind)], " and ",
                       Describe(*inputs.projections.down.layout), " to ", Describe(plan.output))) &&
      CompareStatus(implementation_.Mlp(plan, inputs, actual.bytes.data()), sums.status(), {})) {
    CheckSums(*sums, actual, reference::Bound::kAnyData);
  }
  return actual;
}

void CaseContext::CheckSums(absl::Span<const reference::Sum> sums, const Tensor& actual,
                            reference::Bound bound) {
  const auto check_range = [&](size_t offset, size_t count) {
    const uint8_t* output = actual.bytes.data() + offset * GetDtypeInfo(actual.dtype()).bytes;
    const auto range = sums.subspan(offset, count);
    NC_RETURN_IF_ERROR(reference::CheckLinear(range, actual.dtype(), output));
    if (bound == reference::Bound::kAnyData) return absl::OkStatus();
    return reference::CheckLinear(range, actual.dtype(), output, bound);
  };
  const absl::Status status = check_range(0, sums.size());
  if (status.ok()) return;
  Fail(status.message());
  for (size_t i = 0; i < sums.size(); ++i) result_.mismatches.values += !check_range(i, 1).ok();
}

}  // namespace narrowcast::conformance

// The API for cases: each call runs on the implementation and is compared with the reference.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/types/span.h"
#include "narrowcast/conformance/implementation.h"
#include "narrowcast/conformance/suite.h"
#include "narrowcast/conformance/test_data.h"
#include "narrowcast/reference.h"

namespace narrowcast::conformance {

// The element index that a call's error must report. If unset, the call must succeed, so a case
// cannot pass because both the implementation and the reference reject its input.
using ExpectedErrorIndex = std::optional<int64_t>;

struct LinearCaseOptions {
  std::optional<Dtype> output;
  const Tensor* bias = nullptr;
  const Tensor* experts = nullptr;
  reference::Bound bound = reference::Bound::kAnyData;  // kAnyData is always checked too.
};

struct LoadedWeights {
  const Quantized* weights;
  LinearFunction run_linear;  // Empty if Load failed or was skipped.
};

struct MlpBlock {
  bool is_fused() const {
    return gate_layout == GateLayout::kConcatenated || gate_layout == GateLayout::kInterleaved;
  }

  GateLayout gate_layout;
  Activation activation;
  Projections<std::optional<Quantized>> weights;
  Projections<std::optional<Tensor>> biases;
};

struct MlpCaseOptions {
  std::optional<Dtype> output;
  const Tensor* experts = nullptr;
  const Tensor* routing_weights = nullptr;
};

// A failure is recorded and the case continues. Quantize, Dequantize and Cast return the
// reference's result, so later inputs do not depend on the implementation. Linear and Mlp
// return the actual result, or constant bytes if the filter excludes them.
class CaseContext {
 public:
  CaseContext(Implementation& implementation, const CallFilter& filter, const Random& random,
              CaseResult& result)
      : implementation_(implementation), filter_(filter), random_(random), result_(result) {}

  Random& random() { return random_; }
  Implementation& implementation() { return implementation_; }
  bool is_selected(CallKind call, std::optional<Rule> rule = {}) const {
    return filter_.Matches(call, rule);
  }

  // `input_scales` holds the scale planes that `settings` marks as inputs.
  Quantized Quantize(const Tensor& input, const Format& format,
                     const QuantizeSettings& settings = {}, const Quantized* input_scales = nullptr,
                     ExpectedErrorIndex error_index = {});
  Tensor Dequantize(const Quantized& input, Dtype dtype, ExpectedErrorIndex error_index = {});
  Tensor Cast(const Tensor& input, Dtype target, const CastSettings& settings = {},
              ExpectedErrorIndex error_index = {});
  // `weights` must outlive the result.
  LoadedWeights Load(const Quantized& weights, ExpectedErrorIndex error_index = {});
  Tensor Linear(const Tensor& activations, const LoadedWeights& loaded,
                const LinearCaseOptions& options = {});
  Tensor Mlp(const Tensor& activations, const MlpBlock& block, const MlpCaseOptions& options = {});

  // Starts a call that the case makes directly. Failure messages begin with `description`.
  void BeginCall(std::string description);
  void Fail(std::string_view message);  // Ignores an empty `message`.
  // Fails unless the elements of `actual` from index `offset` have the bits in `expected`.
  void ExpectBits(std::string_view label, const Tensor& actual, absl::Span<const uint64_t> expected,
                  int64_t offset = 0);

 private:
  // Returns whether the filter selects a call whose reference result is `expected`, and begins it.
  bool BeginSelectedCall(CallKind call, std::optional<Rule> rule, const absl::Status& expected,
                         std::string description);
  // Fails if the statuses differ. Returns true if both are OK, so outputs can be compared.
  bool CompareStatus(const absl::Status& actual, const absl::Status& expected,
                     ExpectedErrorIndex error_index);
  void CheckSums(absl::Span<const reference::Sum> sums, const Tensor& actual,
                 reference::Bound bound);

  Implementation& implementation_;
  const CallFilter& filter_;
  Random random_;
  CaseResult& result_;
  std::string current_call_;
};

}  // namespace narrowcast::conformance

// Divides the weights of a linear call whose single row or bias does not fit in a message.
#pragma once

#include "narrowcast/client.h"
#include "narrowcast/plan.h"

namespace narrowcast::client {

// An upper bound on the fields of a linear request other than its payloads.
inline constexpr int64_t kOtherFieldBytes = 512;

// A validated call. The members must outlive it.
struct WideLinear {
  // Returns false if no slice is smaller than the weights.
  bool CanSlice() const;

  // Multiplies by each slice of the weights as a separate bank. If the columns are sliced, the f32
  // partial products are summed in f64 and rounded once. A backend selects its order of summation
  // per bank, so the last bits can differ from those of an undivided call.
  absl::Status MultiplyInSlices(ByteSpan output) const;

  const Client& client;
  const LinearPlan& plan;
  const Layout& layout;
  const Planes& weights;
  const TensorView& activations;
  const LinearOptions& options;
  absl::Time deadline;
  std::string_view affinity;
};

}  // namespace narrowcast::client

// Splits a long linear or Mlp call by rows, so that it releases its worker at regular intervals.
// The result is unchanged, because each output row depends only on its own activations.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "narrowcast/backend.h"

namespace narrowcast::server {

// Returns the work for one activation row and one expert.
int64_t CountMlpRowMultiplyAdds(const MlpPlan& plan, const Grid& down, int64_t input_cols);

// Each returns 1 unless the call would take more than a few hundred milliseconds.
int64_t CountLinearSlices(const LinearPlan& plan, const Grid& weights, bool is_cpu);
int64_t CountMlpSlices(const MlpPlan& plan, const Grid& down, int64_t input_cols, bool is_cpu);

// Runs one of `slice_count` slices of `call`. `slice_count` must be 1 or at most the row count.
absl::Status RunLinearSlice(Backend& backend, const Bank& bank, const LinearCall& call,
                            int64_t slice_index, int64_t slice_count);
absl::Status RunMlpSlice(Backend& backend, const Projections<const Bank*>& banks,
                         const MlpCall& call, int64_t slice_index, int64_t slice_count);

}  // namespace narrowcast::server

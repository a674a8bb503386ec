// Splits a batch of Mlp calls into groups of terms that fit a backend's scratch memory. Nothing
// here dereferences a buffer, so they may be device memory.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "narrowcast/backend.h"
#include "narrowcast/linear_rows.h"
#include "narrowcast/mlp_slots.h"

namespace narrowcast {

// A backend runs a group in four steps: the gate and up rows, the activation of each slot, the down
// rows, and the sums.
struct MlpGroup {
  Projections<std::vector<LinearRow>> rows;  // One for each term, sorted by expert.
  std::vector<SlotInfo> slots;
  std::vector<RoutedSum> sums;
};

// The slots take at most `max_bytes`, or two slots if that is more. `calls` must not be empty.
MlpSlots PlanMlpSlots(const Projections<const Bank*>& banks, absl::Span<const MlpCall> calls,
                      int64_t max_bytes);

// Passes each group to `run`, and stops at the first error. `scratch` has `slots.total_bytes()`.
absl::Status ForEachMlpGroup(const Projections<const Bank*>& banks, absl::Span<const MlpCall> calls,
                             const MlpSlots& slots, uint8_t* scratch,
                             absl::FunctionRef<absl::Status(const MlpGroup&)> run);

}  // namespace narrowcast

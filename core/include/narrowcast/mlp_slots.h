// The scratch memory of an Mlp call. It depends only on the standard library, so device code can
// include it.
//
// A term is one activation row's pass through one expert, and has one slot. A slot starts with f32
// sums: first those of the gate and up projections, and later those of the down projection. A
// separate gate is stored as if it were concatenated. The activation's result follows the sums.
#pragma once

#include <cstdint>

#include "narrowcast/dtype.h"

namespace narrowcast {

struct MlpSlots {
  constexpr int64_t total_bytes() const { return count * slot_bytes; }

  int64_t count;
  int64_t slot_bytes;
  int64_t hidden_offset;  // The byte offset of the activation's result in a slot.
  int64_t hidden_cols;
  int64_t output_cols;
};

// Describes a slot that is in use.
struct SlotInfo {
  const uint8_t* routing_weight;  // Null for a weight of 1.
  Dtype weight_dtype;
  Dtype hidden_dtype;
};

// The weighted sum of consecutive slots. `output` may be the first of them.
struct RoutedSum {
  int64_t first_slot;
  int64_t slot_count;
  uint8_t* output;
  Dtype output_dtype;
};

}  // namespace narrowcast

#pragma once

#include <string>

#include "narrowcast/bench/workload.h"

namespace narrowcast::bench {

// Returns the ggml equivalent of a quantize, dequantize, linear or mlp `spec`. `type_name` is a
// ggml tensor type such as "mxfp4". Dense values are always f32, and the workload's cost is zero.
absl::StatusOr<Workload> MakeGgmlWorkload(const Spec& spec, const std::string& type_name,
                                          int thread_count);

}  // namespace narrowcast::bench

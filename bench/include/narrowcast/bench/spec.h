// The description of a benchmark case, which is parsed from one line:
//
//   quantize DTYPE FORMAT ROWSxCOLS [block=RxC] [rule=RULE]
//   dequantize DTYPE FORMAT ROWSxCOLS [block=RxC]
//   linear DTYPE FORMAT OUTxIN [m=ROWS] [block=RxC]
//   mlp DTYPE FORMAT HIDDENxINTERMEDIATE [m=ROWS] [experts=COUNT] [top_k=COUNT] [block=RxC]
//   cast DTYPE DTYPE ROWSxCOLS
//
// An mlp is a SwiGLU block with a concatenated gate_up matrix. It is dense without `experts=`.
//
// Values are normally distributed with standard deviation `sigma=` (default 1); e8m0, which is
// unsigned, gets their magnitudes. Buffers start `offset=` bytes (default 0) into a page.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "narrowcast/plan.h"

namespace narrowcast::bench {

enum class Call : uint8_t { kQuantize, kDequantize, kLinear, kCast, kMlp };

struct Spec {
  Call call;
  Dtype dtype;
  std::string format;  // For a cast, the target dtype.
  Shape shape;
  QuantizeSettings settings;
  int64_t m = 1;
  int64_t experts = 0;  // 0 for a dense mlp.
  int64_t top_k = 1;
  double sigma = 1;
  int64_t offset = 0;
};

absl::StatusOr<Spec> ParseSpec(std::string_view line);

// Returns large cases that cover each operation and each format.
std::vector<std::string> ListDefaultSpecs();

}  // namespace narrowcast::bench

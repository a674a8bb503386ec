// Lists, filters and runs conformance cases.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "absl/types/span.h"
#include "narrowcast/conformance/call_filter.h"
#include "narrowcast/conformance/implementation.h"

namespace narrowcast::conformance {

class CaseContext;

struct Case {
  std::string name;  // Such as "quantize/nvfp4/boundaries".
  std::function<void(CaseContext&)> run;
};

// Counts of mismatched elements. Each element is counted in exactly one field.
struct MismatchCounts {
  int64_t scales = 0;      // Includes global scales.
  int64_t codes = 0;       // Quantize codes in blocks whose scale matches.
  int64_t zero_signs = 0;  // Zeros that differ from the expected zero only in sign.
  int64_t values = 0;      // Outputs of Dequantize, Cast, PlanarLinear and Mlp.

  MismatchCounts& operator+=(const MismatchCounts& other);
  friend bool operator==(const MismatchCounts&, const MismatchCounts&) = default;
};

struct CaseResult {
  std::string name;
  std::string failure;  // The first failure message; empty if the case passed.
  MismatchCounts mismatches;
  int64_t calls = 0;
  double seconds = 0;
};

// An export records the version of the suite, and is checked with that version's cases. In version
// 1, a Cast from one integer dtype to another wraps in every overflow mode.
inline constexpr int kSuiteVersion = 2;

// Returns the cases that need only an `Implementation`, and no server.
std::vector<Case> MakeNumericCases(int version = kSuiteVersion);

// Returns the cases whose name matches one of `filters` at its start or after a slash. `*` matches
// any substring. Returns all cases if `filters` is empty.
std::vector<Case> SelectCases(std::vector<Case> cases, absl::Span<const std::string> filters);

// The inputs of a case depend only on `seed` and the case name, on every machine. The
// calls that `filter` excludes do not reach `implementation`, and are not counted.
CaseResult RunCase(const Case& test_case, Implementation& implementation, uint64_t seed,
                   const CallFilter& filter = {});

}  // namespace narrowcast::conformance

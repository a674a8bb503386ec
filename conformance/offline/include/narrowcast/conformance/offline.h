// File-based conformance for kernels in any language. docs/conformance.md describes the files.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "narrowcast/conformance/suite.h"

namespace narrowcast::conformance {

// Writes the inputs and expected outputs of each case, and a manifest. Calls that are expected to
// fail or that `filter` excludes are omitted, as are cases with no other calls. `directory` must be
// empty or must not exist. Returns the number of cases written.
absl::StatusOr<int64_t> ExportCases(absl::Span<const Case> cases, uint64_t seed,
                                    const CallFilter& filter,
                                    const std::filesystem::path& directory);

struct Manifest {
  uint64_t seed;
  CallFilter filter;
  std::vector<Case> cases;
};

absl::StatusOr<Manifest> ReadManifest(const std::filesystem::path& directory);

// Compares the stored outputs of a case with the reference. A missing output fails the case.
CaseResult CheckCase(const Case& test_case, uint64_t seed, const CallFilter& filter,
                     const std::filesystem::path& directory);

}  // namespace narrowcast::conformance

// Selects the variant of a request that its targets read correctly.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "checkpoint/plan/variant.h"

namespace narrowcast::checkpoint {

// Returns the most preferred variant, and appends the reasons for it to `notes`. If none suits the
// targets, fails with INVALID_ARGUMENT and names the flags for which one does.
absl::StatusOr<Assignment> SelectVariant(const Request& request, std::vector<std::string>& notes);

// Returns one element for each of kLoaderNames.
std::vector<LoaderSupport> PredictLoaderSupport(const Request& request,
                                                const Assignment& assignment);

}  // namespace narrowcast::checkpoint

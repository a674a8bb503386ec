// The HTML report of `narrowcast compare`.
#pragma once

#include <optional>
#include <string>

#include "narrowcast/comparison.h"
#include "narrowcast/sensitivity.h"

namespace narrowcast::cli {

// Returns a self-contained page without scripts.
std::string RenderComparisonPage(const Comparison& comparison,
                                 const std::optional<SensitivityRanking>& ranking);

}  // namespace narrowcast::cli

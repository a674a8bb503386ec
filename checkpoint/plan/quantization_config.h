// Describes a quantized output to its loaders.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "checkpoint/plan/variant.h"

namespace narrowcast::checkpoint {

// Returns the members to add to config.json, of which quantization_config is the main one.
Json MakeConfigAdditions(const Architecture& architecture, const Assignment& assignment,
                         const std::vector<WeightPlan>& plans);

// The functions below name modules in a config. A loader matches the entries against its own module
// names, which may differ from those in the checkpoint or be absent from it.

struct DenseModules {
  std::vector<std::string> names;     // In the syntax of the method.
  std::vector<std::string> patterns;  // The same, as regexes for transformers.
};
DenseModules ListDenseModules(const Architecture& architecture, Method method,
                              const std::vector<WeightPlan>& plans);

// Returns the compressed-tensors targets of each scheme other than the assignment's default.
std::map<Scheme, std::vector<std::string>> ListGroupTargets(const Architecture& architecture,
                                                            const Assignment& assignment,
                                                            const std::vector<WeightPlan>& plans);

}  // namespace narrowcast::checkpoint

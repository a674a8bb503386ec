// Infers the role of a tensor in a model from its dot-separated name.
#pragma once

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace narrowcast::checkpoint {

inline bool IsOneOf(std::string_view value, std::initializer_list<std::string_view> options) {
  return std::ranges::contains(options, value);
}

// Returns whether the glob `pattern` matches a consecutive sequence of the parts of `name`.
inline bool MatchesPattern(const std::string& pattern, const std::string& name) {
  // fnmatch is slow, and a large model has 100,000 names.
  if (!name.contains(std::string_view(pattern).substr(0, pattern.find_first_of("*?[\\."))))
    return false;
  return fnmatch(("*." + pattern + ".*").c_str(), ("." + name + ".").c_str(), 0) == 0;
}

// Holds views into `name`. For "model.layers.0.mlp.up_proj.weight", `parts` ranges from "model" to
// the leaf, "up_proj".
struct TensorName {
  explicit TensorName(std::string_view name) : parts(absl::StrSplit(name, '.')) {
    is_weight = parts.size() > 1 && parts.back() == "weight";
    if (is_weight) parts.pop_back();
  }

  static bool IsNumber(std::string_view part) {
    return !part.empty() && std::ranges::all_of(part, absl::ascii_isdigit);
  }

  std::string_view leaf() const { return parts.back(); }
  std::string JoinParts(size_t begin, size_t end) const {
    return absl::StrJoin(parts.begin() + begin, parts.begin() + end, ".");
  }
  std::string module() const { return JoinParts(0, parts.size()); }
  std::string parent() const { return JoinParts(0, parts.size() - 1); }

  // Returns the index of the first part that satisfies `predicate`.
  std::optional<size_t> FindPart(const auto& predicate) const {
    const auto found = std::ranges::find_if(parts, predicate);
    return found == parts.end() ? std::nullopt : std::optional<size_t>(found - parts.begin());
  }

  // Returns the index of the layer number, or std::nullopt outside the repeated layers.
  std::optional<size_t> layer_index() const { return FindPart(IsNumber); }

  // Returns the index of "experts", for a routed expert or a stack of them.
  std::optional<size_t> experts_index() const {
    const auto index = FindPart([](std::string_view part) { return part == "experts"; });
    return index && *index + 1 < parts.size() ? index : std::nullopt;
  }
  bool is_single_expert() const { return experts_index() && IsNumber(parts[*experts_index() + 1]); }
  bool is_fused_experts() const {
    return !is_weight && experts_index() == parts.size() - 2 &&
           IsOneOf(leaf(), {"gate_up_proj", "down_proj"});
  }

  // Returns the index of the part that names an auxiliary network: an image or audio encoder, its
  // projector, or the multi-token prediction layers.
  std::optional<size_t> auxiliary_index() const;

  std::vector<std::string_view> parts;
  bool is_weight;  // Whether the name ends in ".weight".
};

}  // namespace narrowcast::checkpoint

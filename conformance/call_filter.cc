#include "narrowcast/conformance/call_filter.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::conformance {

absl::StatusOr<CallFilter> CallFilter::Parse(const std::vector<std::string>& call_names,
                                             const std::vector<std::string>& rule_names) {
  CallFilter filter;
  for (const std::string& name : call_names) {
    const auto* match = std::ranges::find(kCallNames, name);
    if (match == kCallNames.end()) {
      return absl::InvalidArgumentError(absl::StrCat(
          "call must be one of ", absl::StrJoin(kCallNames, ", "), "; got ", Quote(name)));
    }
    filter.calls.push_back(static_cast<CallKind>(match - kCallNames.begin()));
  }
  for (const std::string& name : rule_names) {
    NC_ASSIGN_OR_RETURN(filter.rules.emplace_back(), ParseRule(name));
  }
  return filter;
}

bool CallFilter::Matches(CallKind call, std::optional<Rule> rule) const {
  return (calls.empty() || std::ranges::contains(calls, call)) &&
         (!rule || rules.empty() || std::ranges::contains(rules, *rule));
}

}  // namespace narrowcast::conformance

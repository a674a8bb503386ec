#include "narrowcast/conformance/suite.h"

#include <fnmatch.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "absl/strings/str_cat.h"
#include "conformance/cases/cases.h"
#include "narrowcast/conformance/calibrated_cases.h"
#include "narrowcast/conformance/case_context.h"

namespace narrowcast::conformance {

MismatchCounts& MismatchCounts::operator+=(const MismatchCounts& other) {
  scales += other.scales;
  codes += other.codes;
  zero_signs += other.zero_signs;
  values += other.values;
  return *this;
}

void AddForFormats(Cases& cases, std::string_view group, std::string_view name,
                   void (*run)(CaseContext&, const Format&), bool (*is_supported)(const Format&)) {
  for (const Format& format : kFormats) {
    if (is_supported != nullptr && !is_supported(format)) continue;
    cases.push_back({absl::StrCat(group, "/", format.name, "/", name),
                     [run, &format](CaseContext& context) { run(context, format); }});
  }
}

std::vector<Case> MakeNumericCases(int version) {
  Cases cases;
  AddKnownAnswerCases(cases);
  AddQuantizeCases(cases);
  AddDequantizeCases(cases);
  AddShapeCases(cases);
  AddWeightValidationCases(cases);
  AddCastCases(cases, version);
  AddLinearCases(cases);
  AddMlpCases(cases);
  cases.append_range(MakeCalibratedCases());
  return cases;
}

std::vector<Case> SelectCases(std::vector<Case> cases, absl::Span<const std::string> filters) {
  if (filters.empty()) return cases;
  std::erase_if(cases, [&](const Case& test_case) {
    return std::ranges::none_of(filters, [&](const std::string& filter) {
      return fnmatch(("*/" + filter + "*").c_str(), ("/" + test_case.name).c_str(), 0) == 0;
    });
  });
  return cases;
}

CaseResult RunCase(const Case& test_case, Implementation& implementation, uint64_t seed,
                   const CallFilter& filter) {
  const auto start = std::chrono::steady_clock::now();
  CaseResult result = {test_case.name};
  CaseContext context(implementation, filter, Random(seed, test_case.name), result);
  test_case.run(context);
  result.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return result;
}

}  // namespace narrowcast::conformance

// Runs every numeric conformance case on every backend, with guarded buffers. Pass
// --gtest_random_seed=N to generate different inputs.
#include <string>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "gtest/gtest.h"
#include "narrowcast/conformance/suite.h"
#include "tests/kernels/backend/backend_implementation.h"
#include "tests/kernels/backend/backend_suite.h"
#include "tests/kernels/backend/guarded_implementation.h"

namespace narrowcast::conformance {

void PrintTo(const Case& test_case, std::ostream* out) { *out << test_case.name; }

namespace {

using Conformance = testing::TestWithParam<std::tuple<BackendUnderTest, Case>>;

TEST_P(Conformance, MatchesReference) {
  const auto& [under_test, test_case] = GetParam();
  const auto backend = under_test.make();
  ASSERT_TRUE(backend.ok()) << backend.status();
  const uint64_t seed = GTEST_FLAG_GET(random_seed);
  BackendImplementation unguarded(**backend);
  GuardedImplementation guarded(unguarded, seed);
  const CaseResult result = conformance::RunCase(test_case, guarded, seed);
  EXPECT_EQ(result.failure, "");
  EXPECT_GT(result.calls, 0);
}

std::string MakeTestName(const testing::TestParamInfo<Conformance::ParamType>& info) {
  const auto& [backend, test_case] = info.param;
  return absl::StrReplaceAll(absl::StrCat(backend.name, "_", test_case.name),
                             {{"/", "_"}, {"-", "_"}, {".", "_"}});
}

// The solver, and not a backend, implements the calibrated rule.
std::vector<Case> MakeBackendCases() {
  std::vector<Case> cases = MakeNumericCases();
  std::erase_if(cases, [](const Case& test) { return test.name.starts_with("calibrated/"); });
  return cases;
}

INSTANTIATE_TEST_SUITE_P(, Conformance,
                         testing::Combine(testing::ValuesIn(GetBackendsUnderTest()),
                                          testing::ValuesIn(MakeBackendCases())),
                         MakeTestName);

}  // namespace
}  // namespace narrowcast::conformance

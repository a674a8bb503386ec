#include <algorithm>
#include <cerrno>
#include <fstream>
#include <print>
#include <ranges>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "cli/commands/command.h"
#include "cli/flags/server_flags.h"
#include "cli/output/conformance_report.h"
#include "cli/output/formatting.h"
#include "narrowcast/conformance/offline.h"
#include "narrowcast/conformance/server_implementation.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::cli {
namespace {

using conformance::Case;
using conformance::CaseResult;

std::string QuoteForShell(std::string_view text) {
  return absl::StrCat("'", absl::StrReplaceAll(text, {{"'", "'\\''"}}), "'");
}

// Returns the options that the command line or the environment has set, as shell arguments.
std::string FormatArguments(const std::vector<CLI::Option*>& options) {
  std::string arguments;
  for (const CLI::Option* option : options) {
    if (option->empty()) continue;
    if (option->get_expected() > 0) {
      absl::StrAppend(&arguments, " ", option->get_name(), " ",
                      QuoteForShell(option->as<std::string>()));
    } else if (option->as<bool>()) {
      absl::StrAppend(&arguments, " ", option->get_name());
    }
  }
  return arguments;
}

class ConformanceCommand : public Command {
 public:
  void AddFlags(CLI::App& app) override {
    app.add_option("--filter", filters_, "Select cases, such as nvfp4 or 'linear/*/tails'");
    app.add_option("--call", call_names_,
                   "Make only these calls: " + absl::StrJoin(conformance::kCallNames, ", "));
    app.add_option("--rule", rule_names_, "Skip the Quantize calls that apply another scale rule");
    app.add_option("--seed", seed_, "The seed of the random inputs");
    app.add_flag("--list", list_, "Print the case names without running the cases");
    app.add_option("--junit", junit_path_, "Also write the results to this file, as JUnit XML");
    app.add_option("--export", export_directory_, "Export the cases to this new directory");
    app.add_option("--check", check_directory_, "Verify the outputs in this exported directory");
    AddJsonFlag(app, json_);
    const auto option_count = std::ssize(app.get_options());
    server_.AddFlags(app);
    server_options_.assign_range(app.get_options() | std::views::drop(option_count));
  }

  absl::Status Run() override {
    const bool has_server_flags = std::ranges::any_of(server_options_, IsSetOnCommandLine);
    if (has_server_flags + !export_directory_.empty() + !check_directory_.empty() > 1) {
      return MakeUsageError("specify only one of --export, --check and the server flags");
    }
    if (!check_directory_.empty() && seed_ != 0) {
      return MakeUsageError(
          "--seed cannot be combined with --check, which uses the manifest's seed");
    }
    if (!junit_path_.empty() && (list_ || !export_directory_.empty())) {
      return MakeUsageError("--junit cannot be combined with --list or --export");
    }
    const auto call_filter = conformance::CallFilter::Parse(call_names_, rule_names_);
    if (!call_filter.ok()) return MakeUsageError(call_filter.status().message());
    call_filter_ = *call_filter;
    if (list_) return ListCases();
    if (!export_directory_.empty()) return ExportCases();
    return check_directory_.empty() ? VerifyServer() : VerifyDirectory();
  }

 private:
  absl::StatusOr<std::vector<Case>> FilterCases(const std::vector<Case>& cases) const {
    for (const std::string& filter : filters_) {
      if (!conformance::SelectCases(cases, {filter}).empty()) continue;
      return MakeUsageError(absl::StrCat("no case matches ", Quote(filter), "; --list shows them"));
    }
    if (cases.empty()) return absl::InvalidArgumentError("there is no case to run");
    return conformance::SelectCases(cases, filters_);
  }

  // The cases that send raw messages need a complete server.
  std::vector<Case> MakeCases(const std::string& address = "",
                              const Credentials& credentials = {}) const {
    return export_directory_.empty() && call_filter_.selects_all()
               ? conformance::MakeServerCases(address, credentials)
               : conformance::MakeNumericCases();
  }

  absl::Status ListCases() const {
    std::vector<Case> cases = MakeCases();
    if (!check_directory_.empty()) {
      NC_ASSIGN_OR_RETURN(auto manifest, conformance::ReadManifest(check_directory_));
      cases = std::move(manifest.cases);
    }
    NC_ASSIGN_OR_RETURN(cases, FilterCases(cases));
    const auto names = cases | std::views::transform(&Case::name) | std::ranges::to<std::vector>();
    if (json_) {
      PrintJson({{"cases", names}});
    } else {
      std::println("{}", absl::StrJoin(names, "\n"));
    }
    return absl::OkStatus();
  }

  absl::Status ExportCases() const {
    NC_ASSIGN_OR_RETURN(const auto cases, FilterCases(MakeCases()));
    NC_ASSIGN_OR_RETURN(const int64_t case_count,
                        conformance::ExportCases(cases, seed_, call_filter_, export_directory_));
    if (json_) {
      PrintJson({{"directory", export_directory_}, {"seed", seed_}, {"exported", case_count}});
    } else {
      std::println(
          "Exported {} cases. Write the outputs that manifest.json lists, then run:\n"
          "  narrowcast conformance --check {}",
          case_count, QuoteForShell(export_directory_));
    }
    return absl::OkStatus();
  }

  absl::Status VerifyDirectory() const {
    NC_ASSIGN_OR_RETURN(const auto manifest, conformance::ReadManifest(check_directory_));
    conformance::CallFilter filter = manifest.filter;
    if (!call_filter_.calls.empty()) filter.calls = call_filter_.calls;
    if (!call_filter_.rules.empty()) filter.rules = call_filter_.rules;
    return RunCases({Quote(check_directory_), manifest.seed}, manifest.cases,
                    " --check " + QuoteForShell(check_directory_), [&](const Case& test_case) {
                      return conformance::CheckCase(test_case, manifest.seed, filter,
                                                    check_directory_);
                    });
  }

  absl::Status VerifyServer() {
    const std::string flags = absl::StrCat(FormatArguments(server_options_), " --seed ", seed_);
    NC_ASSIGN_OR_RETURN(const Client client, server_.Connect({.timeout = absl::Minutes(1)}));
    conformance::ServerImplementation implementation(client);
    const std::string device = Quote(client.info().device + ", " + client.info().device_name);
    const auto cases = MakeCases(server_.address(), server_.credentials());
    return RunCases({device, seed_}, cases, flags, [&](const Case& test_case) {
      return conformance::RunCase(test_case, implementation, seed_, call_filter_);
    });
  }

  // `flags` select the same implementation and inputs in the command that reproduces a failure.
  absl::Status RunCases(ConformanceReport report, const std::vector<Case>& all_cases,
                        std::string flags,
                        absl::FunctionRef<CaseResult(const Case&)> run_case) const {
    NC_ASSIGN_OR_RETURN(const std::vector<Case> cases, FilterCases(all_cases));
    for (const std::string& name : call_names_) absl::StrAppend(&flags, " --call ", name);
    for (const std::string& name : rule_names_) absl::StrAppend(&flags, " --rule ", name);
    for (const Case& test_case : cases) {
      CaseResult result = run_case(test_case);
      if (result.calls == 0 && result.failure.empty()) continue;
      const ConformanceReport::Row& row = report.rows.emplace_back(
          std::move(result),
          absl::StrCat("narrowcast conformance", flags, " --filter ", test_case.name));
      if (!json_ && !row.result.failure.empty()) ConformanceReport::PrintFailure(row);
    }
    if (report.rows.empty()) {
      return MakeUsageError("--call and --rule exclude every call of the selected cases");
    }
    json_ ? report.PrintAsJson() : report.PrintSummary();
    if (!junit_path_.empty()) {
      std::ofstream file(junit_path_);
      file << report.ToJunitXml() << std::flush;
      if (!file) return absl::ErrnoToStatus(errno, "cannot write " + Quote(junit_path_));
    }
    if (report.failure_count() == 0) return absl::OkStatus();
    return absl::InternalError(
        absl::StrFormat("%d of %d cases failed", report.failure_count(), report.rows.size()));
  }

  ServerFlags server_;
  std::vector<CLI::Option*> server_options_;
  std::vector<std::string> filters_;
  std::vector<std::string> call_names_;
  std::vector<std::string> rule_names_;
  conformance::CallFilter call_filter_;
  uint64_t seed_ = 0;
  bool list_ = false;
  std::string junit_path_;
  std::string export_directory_;
  std::string check_directory_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> MakeConformanceCommand() { return std::make_unique<ConformanceCommand>(); }

}  // namespace narrowcast::cli

#include <algorithm>
#include <filesystem>
#include <functional>
#include <optional>
#include <print>
#include <ranges>

#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "cli/commands/command.h"
#include "cli/flags/server_flags.h"
#include "cli/output/comparison_page.h"
#include "cli/output/formatting.h"
#include "cli/output/progress_bar.h"
#include "narrowcast/comparison.h"
#include "narrowcast/conversion.h"
#include "narrowcast/names.h"
#include "narrowcast/selection.h"
#include "narrowcast/sensitivity.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::cli {
namespace {

namespace fs = std::filesystem;

// Parses "NAME" or "NAME:RULE".
absl::StatusOr<Candidate> ParseCandidate(std::string_view spec) {
  const std::pair<std::string_view, std::string_view> fields =
      absl::StrSplit(spec, absl::MaxSplits(':', 1));
  NC_ASSIGN_OR_RETURN(const Format* format, ParseFormat(fields.first, "--format"));
  if (fields.second.empty()) return Candidate{format, GetDefaultRule(*format)};
  NC_ASSIGN_OR_RETURN(const Rule rule, ParseRule(fields.second, "the rule in --format"));
  NC_RETURN_IF_ERROR(
      (QuantizationOptions{.format = format->name, .rule = rule}.CheckCompatibility()));
  return Candidate{format, rule};
}

absl::StatusOr<std::vector<Candidate>> ParseCandidates(std::vector<std::string> specs) {
  if (specs.empty()) {
    for (const Format& format : kFormats) {
      // hif8_rank represents the same values as hif8.
      if (format.element != Dtype::kHif8Rank) specs.emplace_back(format.name);
    }
  }
  std::vector<Candidate> candidates;
  for (const std::string& spec : specs) {
    NC_ASSIGN_OR_RETURN(const Candidate candidate, ParseCandidate(spec));
    if (!std::ranges::contains(candidates, candidate.name(), &Candidate::name)) {
      candidates.push_back(candidate);
    }
  }
  return candidates;
}

Json ToJson(const Candidate& candidate, const absl::StatusOr<ErrorStats>& stats) {
  Json json = {{"format", candidate.format->name},
               {"rule", candidate.rule ? Json(ToString(*candidate.rule)) : Json()}};
  if (!stats.ok()) {
    json["skipped"] = stats.status().message();
    return json;
  }
  json.update({{"elements", stats->element_count},
               {"bytes", stats->bytes},
               {"error", stats->relative_error()},
               {"snr_db", stats->snr_db()},
               {"clamped", stats->clamp_count},
               {"vanished", stats->underflow_count}});
  return json;
}

Json ToJson(const Comparison& comparison) {
  Json report = {{"checkpoint_bytes", comparison.checkpoint_bytes},
                 {"totals", Json::array()},
                 {"layers", Json::array()},
                 {"skipped", Json::array()}};
  for (const auto& [candidate, total] : std::views::zip(comparison.candidates, comparison.totals)) {
    Json json = ToJson(candidate, total.stats);
    json.update({{"layers", total.layer_count}, {"checkpoint_bytes", total.checkpoint_bytes}});
    report["totals"].push_back(std::move(json));
  }
  for (const auto& [weight, stats] : comparison.layers) {
    Json json = {
        {"name", weight->name}, {"shape", weight->shape}, {"bytes", weight->stored_bytes()}};
    for (size_t i = 0; i < stats.size(); ++i) {
      json["formats"].push_back(ToJson(comparison.candidates[i], stats[i]));
    }
    report["layers"].push_back(std::move(json));
  }
  for (const auto& [reason, names] : comparison.skipped) {
    for (const std::string& name : names) {
      report["skipped"].push_back({{"name", name}, {"reason", reason}});
    }
  }
  return report;
}

Json ToJson(const SensitivityRanking& ranking) {
  Json report = {{"format", ranking.format->name}};
  for (const SensitivityGroup& group : ranking.groups) {
    Json names;
    for (const Weight* weight : group.weights) names.push_back(weight->name);
    report["groups"].push_back({{"tensors", std::move(names)},
                                {"sensitivity", group.sensitivity},
                                {"loss_fraction", group.loss_fraction},
                                {"element_fraction", group.element_fraction}});
  }
  return report;
}

void PrintSensitivities(const SensitivityRanking& ranking) {
  std::println("{:>7} {:>7}  in {}, most sensitive first", "loss", "weights", ranking.format->name);
  for (const SensitivityGroup& group : ranking.groups) {
    const size_t count = group.weights.size();
    std::println("{:>7} {:>7}  {}{}", FormatPercent(group.loss_fraction),
                 FormatPercent(group.element_fraction), Quote(group.weights.front()->name),
                 count > 1 ? absl::StrFormat(" and %d more", count - 1) : "");
  }
  std::println();
}

void PrintLayers(const Comparison& comparison) {
  for (const Candidate& candidate : comparison.candidates) std::print("{:>18} ", candidate.name());
  std::println(" size and error of");
  for (const auto& [weight, layer_stats] : comparison.layers) {
    for (const absl::StatusOr<ErrorStats>& stats : layer_stats) {
      std::print("{:>10} {:>7} ", stats.ok() ? FormatSize(stats->bytes) : "",
                 stats.ok() ? FormatPercent(stats->relative_error()) : "no fit");
    }
    std::println(" {}", Quote(weight->name));
  }
  std::println();
}

void PrintTotals(const Comparison& comparison) {
  for (const auto& [reason, names] : comparison.skipped) {
    std::println("Skipped {}{}: {}", Quote(names.front()),
                 names.size() > 1 ? absl::StrFormat(" and %d more", names.size() - 1) : "", reason);
  }
  std::println("\n{:18} {:>10} {:>6} {:>5} {:>7} {:>8} {:>8} {:>8}\n{:18} {:>10}", "format",
               "checkpoint", "layers", "bits", "error", "SNR", "clamped", "vanished", "as it is",
               FormatSize(comparison.checkpoint_bytes));
  for (const auto& [candidate, total] : std::views::zip(comparison.candidates, comparison.totals)) {
    const auto& [stats, layer_count, bytes] = total;
    std::print("{:18} {:>10} {:6}", candidate.name(), FormatSize(bytes), layer_count);
    if (layer_count > 0) {
      std::print(" {:5.2f} {:>7} {:5.1f} dB {:>8} {:>8}", stats.bits_per_element(),
                 FormatPercent(stats.relative_error()), stats.snr_db(),
                 FormatPercent(stats.clamp_fraction()), FormatPercent(stats.underflow_fraction()));
    }
    std::println();
  }
}

absl::Status CheckAnyLayerCompared(const Comparison& comparison) {
  if (std::ranges::any_of(comparison.totals, &CandidateTotal::layer_count)) return absl::OkStatus();
  std::string cause = "it has no tensors";
  if (!comparison.layers.empty()) {
    cause = comparison.layers.front().stats.front().status().message();
  } else if (!comparison.skipped.empty()) {
    const auto& [reason, names] = *comparison.skipped.begin();
    cause = absl::StrFormat("%s: %s", Quote(names.front()), reason);
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("%s has no layer to compare (%s); `narrowcast inspect` lists its tensors",
                      Quote(comparison.checkpoint.path().string()), cause));
}

class CompareCommand : public Command {
 public:
  void AddFlags(CLI::App& app) override {
    AddInputArgument(app, path_);
    app.add_option("--format", formats_, "NAME or NAME:RULE; repeatable (default: every format)");
    app.add_option("--html", html_path_, "Write an HTML report, and print only the totals");
    app.add_option("--sensitivity", sensitivity_path_,
                   "Rank the layers by this file from `narrowcast-torch quantize`");
    app.add_flag("--force", force_, "Overwrite the --html file if it exists");
    AddJsonFlag(app, json_);
    AddFilterFlags(app, filter_);
    server_.AddFlags(app);
  }

  absl::Status Run() override {
    const absl::StatusOr<std::vector<Candidate>> candidates = ParseCandidates(formats_);
    NC_RETURN_IF_ERROR(ToUsageError(candidates.status()));
    NC_ASSIGN_OR_RETURN(const Checkpoint input, Checkpoint::Open(path_));
    const absl::StatusOr<std::vector<std::string>> skip_reasons = GetSkipReasons(input, filter_);
    NC_RETURN_IF_ERROR(ToUsageError(skip_reasons.status()));
    std::optional<SensitivityRanking> ranking;
    if (!sensitivity_path_.empty()) {
      NC_ASSIGN_OR_RETURN(ranking, ReadSensitivities(sensitivity_path_, input));
    }
    if (!html_path_.empty()) NC_RETURN_IF_ERROR(CheckHtmlPath(input));
    NC_ASSIGN_OR_RETURN(const Client client, server_.Connect());
    auto progress_bar = std::make_unique<ProgressBar>();
    const auto on_progress = std::bind_front(&ProgressBar::Advance, progress_bar.get());
    NC_ASSIGN_OR_RETURN(const Comparison comparison,
                        CompareFormats(client, input, *skip_reasons, *candidates, on_progress));
    progress_bar.reset();
    NC_RETURN_IF_ERROR(CheckAnyLayerCompared(comparison));
    if (json_) {
      Json report = ToJson(comparison);
      if (ranking) report["sensitivity"] = ToJson(*ranking);
      PrintJson(report);
    } else {
      if (html_path_.empty()) PrintLayers(comparison);
      if (html_path_.empty() && ranking) PrintSensitivities(*ranking);
      PrintTotals(comparison);
    }
    if (html_path_.empty()) return absl::OkStatus();
    return ReplaceFile(html_path_, AsBytes(RenderComparisonPage(comparison, ranking)));
  }

 private:
  absl::Status CheckHtmlPath(const Checkpoint& input) const {
    std::error_code ignored;
    if (!fs::is_directory(fs::absolute(html_path_, ignored).parent_path(), ignored)) {
      return absl::NotFoundError(absl::StrFormat(
          "the parent directory of %s does not exist; create it", Quote(html_path_)));
    }
    if (!fs::exists(html_path_, ignored)) return absl::OkStatus();
    std::vector inputs = {input.path() / "config.json", input.path() / input.index_name(),
                          fs::path(sensitivity_path_)};
    for (const auto& shard : input.shards()) inputs.push_back(shard->path);
    const auto is_output = [&](auto& path) { return fs::equivalent(path, html_path_, ignored); };
    if (!fs::is_regular_file(html_path_, ignored) || std::ranges::any_of(inputs, is_output)) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "%s is part of the input, or is not a regular file; choose another --html path",
          Quote(html_path_)));
    }
    if (force_) return absl::OkStatus();
    return absl::AlreadyExistsError(
        absl::StrFormat("%s exists; pass --force to replace it", Quote(html_path_)));
  }

  std::string path_;
  std::vector<std::string> formats_;
  std::string sensitivity_path_;
  std::string html_path_;
  bool force_ = false;
  bool json_ = false;
  WeightFilter filter_;
  ServerFlags server_;
};

}  // namespace

std::unique_ptr<Command> MakeCompareCommand() { return std::make_unique<CompareCommand>(); }

}  // namespace narrowcast::cli

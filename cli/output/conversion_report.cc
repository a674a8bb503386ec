#include "cli/output/conversion_report.h"

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>
#include <print>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "cli/output/formatting.h"
#include "narrowcast/names.h"

namespace narrowcast::cli {
namespace {

using WeightPlans = std::vector<const WeightPlan*>;

WeightPlans SortPlansByName(const ConversionPlan& conversion) {
  WeightPlans weight_plans;
  for (const OutputShard& shard : conversion.shards) {
    for (const WeightPlan& plan : shard.weight_plans) weight_plans.push_back(&plan);
  }
  std::ranges::sort(weight_plans, {}, &WeightPlan::name);
  return weight_plans;
}

Json ToJson(const std::vector<LoaderSupport>& loaders) {
  constexpr std::array kOutcomeNames = {"loads", "fails", "misreads"};
  Json json = Json::object();
  for (const auto& [loader, version, outcome, is_verified, reason, remedy] : loaders) {
    json[loader] = {{"version", version},
                    {"outcome", kOutcomeNames[std::to_underlying(outcome)]},
                    {"verified", is_verified},
                    {"reason", reason},
                    {"remedy", remedy}};
  }
  return json;
}

void PrintLoaderSupport(const LoaderSupport& support) {
  std::print("{} {}: ", support.loader, support.version);
  if (support.outcome == LoaderSupport::Outcome::kLoads) {
    return std::println("{}", support.is_verified
                                  ? "loads the output."
                                  : "unverified for this model type; no problem is known.");
  }
  std::println("{}, because it {}.{}",
               support.outcome == LoaderSupport::Outcome::kFails ? "rejects the output"
                                                                 : "MISREADS the output",
               support.reason,
               support.remedy.empty() ? "" : " For it, pass " + support.remedy + ".");
}

Json ToJson(const ConversionPlan& conversion, const ConversionResult& result) {
  Json converted = Json::array(), skipped = Json::array(), copied = Json::array();
  int64_t input_bytes = 0;
  for (const WeightPlan* plan : SortPlansByName(conversion)) {
    Json row = {{"name", plan->name},
                {"shape", plan->shape},
                {"input_bytes", plan->input_bytes()},
                {"output_bytes", plan->output_bytes()}};
    if (plan->layout) {
      row["format"] = plan->layout->format().name;
      row["block"] = {plan->layout->grid().block.rows, plan->layout->grid().block.cols};
      row["source"] = plan->source->name;
      if (plan->name != plan->source->name) row["expert"] = plan->first_matrix;
      row["first_row"] = plan->first_row;
      row["transposed"] = plan->transposes != plan->source->transposed;
      row["scale_group"] = plan->scale_group;
      row["fused_group"] = plan->fused_group;
    }
    if (plan->existing_planes && plan->reason.empty()) row["precomputed"] = true;
    if (plan->rule) row["rule"] = ToString(*plan->rule);
    if (plan->dtype) row["dtype"] = ToString(*plan->dtype);
    if (!plan->reason.empty()) row["reason"] = plan->reason;
    (plan->reason.empty() ? converted : skipped).push_back(std::move(row));
    input_bytes += plan->input_bytes();
  }
  for (const FileRange& file : conversion.copied_files) copied.push_back(file.name);
  return {{"output", result.output},
          {"written", result.seconds.has_value()},
          {"seconds", result.seconds.value_or(0)},
          {"shards", conversion.shards.size()},
          {"resumed_shards", result.resumed_shard_count},
          {"input_bytes", input_bytes},
          {"output_bytes", conversion.output_bytes()},
          {"converted", converted},
          {"skipped", skipped},
          {"copied_files", copied},
          {"omitted_files", conversion.omitted_files},
          {"loaders", ToJson(conversion.loaders)},
          {"tensor_parallel_sizes", conversion.tensor_parallel_sizes},
          {"notes", conversion.notes}};
}

std::string FormatGroupHeading(const WeightPlan& plan) {
  const std::string dtype = plan.dtype ? ToString(*plan.dtype) : "";
  if (!plan.reason.empty()) {
    const std::string action = plan.layout
                                   ? absl::StrCat(" and kept in ", plan.layout->format().name)
                               : plan.dtype ? " and converted to " + dtype
                                            : "";
    return absl::StrCat("Skipped", action, ", ", plan.reason);
  }
  if (!plan.layout) return "Converted to " + dtype;
  return absl::StrCat("Converted to ", plan.layout->format().name, ", block ",
                      FormatBlock(plan.layout->grid().block),
                      plan.rule ? absl::StrCat(", rule ", ToString(*plan.rule)) : "",
                      plan.existing_planes ? ", precomputed" : "");
}

// Names that differ only in their numeric parts are printed as one pattern.
void PrintGroup(const std::string& heading, const WeightPlans& weight_plans) {
  std::map<std::string, WeightPlans> plans_by_pattern;
  int64_t input_bytes = 0, output_bytes = 0;
  for (const WeightPlan* plan : weight_plans) {
    std::vector<std::string_view> parts = absl::StrSplit(plan->name, '.');
    const auto is_number = [](std::string_view part) {
      return !part.empty() && std::ranges::all_of(part, absl::ascii_isdigit);
    };
    std::ranges::replace_if(parts, is_number, "*");
    plans_by_pattern[absl::StrJoin(parts, ".")].push_back(plan);
    input_bytes += plan->input_bytes();
    output_bytes += plan->output_bytes();
  }
  std::println("{}: {} tensor{}, {}{}", heading, weight_plans.size(),
               weight_plans.size() == 1 ? "" : "s", FormatSize(input_bytes),
               input_bytes == output_bytes ? "" : " to " + FormatSize(output_bytes));
  for (const auto& [pattern, matches] : plans_by_pattern) {
    std::println("  {:5}  {}", matches.size(),
                 Quote(matches.size() == 1 ? matches[0]->name : pattern));
  }
}

void PrintConversionText(const ConversionPlan& conversion, const ConversionResult& result) {
  std::map<std::string, WeightPlans> groups;
  for (auto* plan : SortPlansByName(conversion)) groups[FormatGroupHeading(*plan)].push_back(plan);
  for (const auto& [heading, weight_plans] : groups) PrintGroup(heading, weight_plans);
  if (conversion.converts_any()) {
    for (const FileRange& file : conversion.copied_files)
      std::println("Copied: {}", Quote(file.name));
  }
  for (const auto& [name, reason] : conversion.omitted_files) {
    std::println("Not copied, {}: {}", reason, Quote(name));
  }
  if (!conversion.converts_any()) return;
  std::println();
  for (const std::string& note : conversion.notes) std::println("{}", note);
  std::ranges::for_each(conversion.loaders, PrintLoaderSupport);
  if (!conversion.tensor_parallel_sizes.empty()) {
    std::println("Tensor-parallel sizes: {}",
                 absl::StrJoin(conversion.tensor_parallel_sizes, ", "));
  }
  if (result.resumed_shard_count > 0) {
    std::println("Resumed with {} of {} shards from an earlier run.", result.resumed_shard_count,
                 conversion.shards.size());
  }
  const std::string size = FormatSize(conversion.output_bytes());
  if (result.seconds) {
    std::println("Wrote {} to {} in {:.1f} s.", size, Quote(result.output), *result.seconds);
  } else {
    std::println("Dry run: {} would be written to {}.", size, Quote(result.output));
  }
}

}  // namespace

void PrintConversionReport(const ConversionPlan& conversion, const ConversionResult& result,
                           bool json) {
  json ? PrintJson(ToJson(conversion, result)) : PrintConversionText(conversion, result);
}

}  // namespace narrowcast::cli

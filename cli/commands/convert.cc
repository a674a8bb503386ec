// narrowcast quantize, and narrowcast dequantize
#include <csignal>
#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "cli/commands/command.h"
#include "cli/flags/server_flags.h"
#include "cli/output/conversion_report.h"
#include "cli/output/progress_bar.h"
#include "narrowcast/checkpoint_writer.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::cli {
namespace {

void AddArchitecturesFlag(CLI::App& app, std::filesystem::path& path) {
  app.add_option("--architectures", path, "A JSON file that replaces the table of architectures");
}

class ConvertCommand : public Command {
 public:
  void AddFlags(CLI::App& app) final {
    AddInputArgument(app, input_path_);
    app.add_option("OUT", result_.output, "The file or directory to write")->required();
    AddConversionFlags(app);
    app.add_flag("--dry-run", dry_run_, "Print the plan without writing any output");
    app.add_flag("--force", force_, "Replace OUT, if it contains only a checkpoint");
    app.add_flag("--no-sync", no_sync_, "Exit without flushing the output to disk");
    AddJsonFlag(app, json_);
    server_.AddFlags(app);
  }

  absl::Status Run() final {
    const absl::Time start = absl::Now();
    NC_RETURN_IF_ERROR(ToUsageError(ParseConversionFlags()));
    NC_ASSIGN_OR_RETURN(const Checkpoint input, Checkpoint::Open(input_path_));
    NC_ASSIGN_OR_RETURN(ConversionPlan conversion, PlanConversion(input));
    if (conversion.converts_any() && dry_run_) {
      NC_RETURN_IF_ERROR(CheckpointWriter::CheckOutput(conversion, result_.output, {force_}));
    } else if (conversion.converts_any()) {
      NC_RETURN_IF_ERROR(WriteOutput(conversion));
      result_.seconds = absl::ToDoubleSeconds(absl::Now() - start);
    }
    PrintConversionReport(conversion, result_, json_);
    if (conversion.converts_any()) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrCat("every tensor of ", Quote(input_path_),
                                                   " was skipped, so nothing was written; ",
                                                   GetAllSkippedHint()));
  }

 private:
  virtual void AddConversionFlags(CLI::App& app) = 0;
  virtual absl::Status ParseConversionFlags() { return absl::OkStatus(); }
  virtual absl::StatusOr<ConversionPlan> PlanConversion(const Checkpoint& input) const = 0;
  virtual const char* GetAllSkippedHint() const = 0;

  absl::Status WriteOutput(ConversionPlan& conversion) {
    std::signal(SIGXFSZ, SIG_IGN);  // Exceeding RLIMIT_FSIZE then fails the write with EFBIG.
    // Connects first, so that an invalid address does not affect an earlier run's staged shards.
    NC_ASSIGN_OR_RETURN(const Client client, server_.Connect({.min_shared_bytes = 64 << 10}));
    NC_ASSIGN_OR_RETURN(
        CheckpointWriter writer,
        CheckpointWriter::Open(conversion, result_.output, {force_, /*sync=*/!no_sync_}));
    result_.resumed_shard_count = writer.finished_shard_count();
    const int64_t total_bytes = writer.remaining_bytes();
    ProgressBar progress_bar;
    NC_RETURN_IF_ERROR(
        writer.Write(client, [&](int64_t bytes) { progress_bar.Advance(bytes, total_bytes); }));
    conversion.notes.append_range(writer.notes());
    return absl::OkStatus();
  }

  std::string input_path_;
  ConversionResult result_;
  bool dry_run_ = false;
  bool force_ = false;
  bool no_sync_ = false;
  bool json_ = false;
  ServerFlags server_;
};

class QuantizeCommand : public ConvertCommand {
  void AddConversionFlags(CLI::App& app) override {
    std::vector<std::string> formats;
    std::vector<std::string> block_formats;
    for (const Format& format : kFormats) {
      formats.push_back(*format.alias == 0 ? format.name
                                           : absl::StrCat(format.name, " (", format.alias, ")"));
      if (!format.fixed_block) block_formats.emplace_back(format.name);
    }
    app.add_option("--format", options_.format,
                   absl::StrCat("FORMAT[:RULE], where FORMAT is one of ",
                                absl::StrJoin(formats, ", "), ", fp8 (block_fp8_f32)"))
        ->required();
    app.add_option(
        "--block", block_,
        "ROWSxCOLS, such as 128x128 or 1xall, for " + absl::StrJoin(block_formats, ", "));
    app.add_option("--rule", rule_,
                   "Overrides the format's default scale rule: " + absl::StrJoin(kRuleNames, ", "));
    AddFilterFlags(app, options_.filter);
    app.add_option("--override", options_.overrides,
                   "PATTERN=FORMAT[:RULE] for matching weights, such as down_proj=fp8");
    app.add_option("--target", options_.targets,
                   "A loader that must read the output: " + absl::StrJoin(kLoaderNames, ", "));
    app.add_option("--precomputed", options_.precomputed,
                   "A directory of codes and scales to write instead of quantizing");
    app.add_flag("--activations", options_.quantizes_activations,
                 "Let engines quantize nvfp4 activations, with input scales from --precomputed");
    AddArchitecturesFlag(app, options_.architectures);
    app.add_flag("--allow-unportable", options_.allow_unportable,
                 "Allow output that loaders misread, such as partial FP8 blocks");
  }

  absl::Status ParseConversionFlags() override {
    if (!block_.empty()) {
      NC_ASSIGN_OR_RETURN(options_.block, ParseBlock(block_));
    }
    if (!rule_.empty()) {
      NC_ASSIGN_OR_RETURN(options_.rule, ParseRule(rule_));
    }
    return options_.CheckCompatibility();
  }

  absl::StatusOr<ConversionPlan> PlanConversion(const Checkpoint& input) const override {
    return PlanQuantization(input, options_);
  }

  const char* GetAllSkippedHint() const override {
    return "see the reasons in the report, and try another --format, --block or --include";
  }

  QuantizationOptions options_;
  std::string block_;
  std::string rule_;
};

class DequantizeCommand : public ConvertCommand {
  void AddConversionFlags(CLI::App& app) override {
    std::vector<std::string> names;
    names.reserve(kDenseDtypes.size());
    for (const Dtype dtype : kDenseDtypes) names.emplace_back(ToString(dtype));
    const auto set_dtype = [this](const std::string& name) { dtype_ = *ParseDtype(name); };
    app.add_option_function<std::string>(
           "--dtype", set_dtype, "The output dtype (default: the dtype in config.json, else bf16)")
        ->check(CLI::IsMember(names));
    AddArchitecturesFlag(app, architectures_);
  }

  absl::StatusOr<ConversionPlan> PlanConversion(const Checkpoint& input) const override {
    return PlanDequantization(input, dtype_, architectures_);
  }

  const char* GetAllSkippedHint() const override { return "the checkpoint is already dense"; }

  std::optional<Dtype> dtype_;
  std::filesystem::path architectures_;
};

}  // namespace

std::unique_ptr<Command> MakeQuantizeCommand() { return std::make_unique<QuantizeCommand>(); }
std::unique_ptr<Command> MakeDequantizeCommand() { return std::make_unique<DequantizeCommand>(); }

}  // namespace narrowcast::cli

#include <algorithm>
#include <cstdio>
#include <print>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "bench/transport/remote_workload.h"
#include "cli/commands/command.h"
#include "cli/flags/credential_flags.h"
#include "cli/output/formatting.h"
#include "narrowcast/bench/measure.h"
#include "narrowcast/cpu_backend.h"
#include "narrowcast/platform/cgroup_limits.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::cli {
namespace {

constexpr int kMaxConcurrency = 1024;
constexpr int kMaxSeconds = 3600;  // The latency of every call is stored.

// Implements `bench --server`.
class LoadGenerator {
 public:
  void AddFlags(CLI::App& app) {
    app.add_option("--server", address_, "Generate load on the server at host:port or unix:PATH");
    app.add_option("--concurrency", settings_.concurrency, "With --server: calls in flight");
    app.add_option("--seconds", settings_.seconds, "With --server: the duration of each case");
    app.add_option("--path", settings_.path,
                   "With --server: auto (the SDK selects), bytes (no shared memory) or region "
                   "(tensors allocated in shared memory)");
    credential_flags_.AddFlags(app);
  }

  bool has_server() const { return !address_.empty(); }
  bool has_default_settings() const { return settings_ == Settings{}; }

  // Each of `cases` must be valid for bench::ParseSpec. If `cases` is empty, runs a default set.
  absl::Status Run(std::vector<std::string> cases, bool json) const {
    const auto& [concurrency, seconds, path_name] = settings_;
    if (concurrency < 1 || concurrency > kMaxConcurrency) {
      return MakeUsageError(absl::StrFormat("--concurrency must be from 1 to %d, got %d",
                                            kMaxConcurrency, concurrency));
    }
    if (!(seconds > 0) || seconds > kMaxSeconds) {
      return MakeUsageError(absl::StrFormat("--seconds must be above 0 and at most %d, got %g",
                                            kMaxSeconds, seconds));
    }
    const absl::StatusOr<bench::TransferPath> path = bench::ParseTransferPath(path_name);
    NC_RETURN_IF_ERROR(ToUsageError(path.status()));
    if (cases.empty()) {
      cases = {"quantize f32 block_fp8 4096x4096", "dequantize f32 block_fp8 4096x4096",
               "linear bf16 block_fp8 256x256", "linear bf16 block_fp8 14336x4096"};
    }
    NC_ASSIGN_OR_RETURN(const Credentials credentials, credential_flags_.LoadCredentials());

    Json results = Json::array();
    for (const std::string& spec : cases) {
      const auto workload = bench::MakeRemoteWorkload(address_, *bench::ParseSpec(spec), *path,
                                                      concurrency, credentials);
      NC_RETURN_IF_ERROR(ToUsageError(workload.status()));
      NC_ASSIGN_OR_RETURN(const auto load, bench::RunLoadFor(workload->callers, seconds));
      const double calls_per_second = static_cast<double>(load.call_count) / load.seconds;
      const double rows_per_second = calls_per_second * workload->rows;
      const double bytes_per_second = calls_per_second * workload->bytes;
      if (!json) {
        if (results.empty()) {
          std::println("{:56} {:>9} {:>10} {:>7} {:>9} {:>9}", "Case", "calls/s", "rows/s", "GB/s",
                       "p50 ms", "p99 ms");
        }
        std::println("{:56} {:9.1f} {:10.0f} {:7.3f} {:9.3f} {:9.3f}", spec, calls_per_second,
                     rows_per_second, bytes_per_second / 1e9, load.p50 * 1e3, load.p99 * 1e3);
        std::fflush(stdout);
      }
      results.push_back({{"case", spec},
                         {"calls", load.call_count},
                         {"calls_per_second", calls_per_second},
                         {"rows_per_second", rows_per_second},
                         {"bytes_per_second", bytes_per_second},
                         {"p50_seconds", load.p50},
                         {"p99_seconds", load.p99}});
    }
    if (json) {
      PrintJson({{"server", address_},
                 {"concurrency", concurrency},
                 {"path", path_name},
                 {"cases", results}});
    }
    return absl::OkStatus();
  }

 private:
  struct Settings {
    int concurrency = 1;
    double seconds = 2;
    std::string path = "auto";

    friend bool operator==(const Settings&, const Settings&) = default;
  };

  std::string address_;
  Settings settings_;
  CredentialFlags credential_flags_;
};

class BenchCommand : public Command {
 public:
  void AddFlags(CLI::App& app) override {
    app.add_option("CASE", cases_,
                   "The cases to run, such as \"quantize bf16 block_fp8 4096x4096 block=1x128\", "
                   "\"dequantize f32 nvfp4 512x512\", \"linear bf16 fp4_planar 14336x4096 m=8\", "
                   "\"mlp bf16 nvfp4 2048x768 experts=128 top_k=8 m=4\" "
                   "or \"cast f32 e4m3 4096x4096\" (default: every call in every format)");
    kernel_options_ = {
        app.add_option("--threads", cpu_.threads, "CPU threads for the kernels; 0 uses all CPUs"),
        app.add_option("--cpu-level", cpu_.level,
                       "An instruction set, such as avx2 (default: the fastest)"),
        app.add_option("--rounds", round_count_, "Samples per case; the median is reported")};
    load_generator_.AddFlags(app);
    AddJsonFlag(app, json_);
  }

  absl::Status Run() override {
    if (round_count_ < 1) return MakeUsageError("--rounds must be at least 1");
    for (const std::string& spec : cases_) {
      NC_RETURN_IF_ERROR(ToUsageError(bench::ParseSpec(spec).status()));
    }
    if (load_generator_.has_server()) {
      if (std::ranges::any_of(kernel_options_, IsSetOnCommandLine)) {
        return MakeUsageError(
            "--threads, --cpu-level and --rounds cannot be combined with --server");
      }
      return load_generator_.Run(cases_, json_);
    }
    if (!load_generator_.has_default_settings()) {
      return MakeUsageError("--concurrency, --seconds and --path need --server");
    }
    if (cases_.empty()) cases_ = bench::ListDefaultSpecs();
    if (cpu_.threads == 0) cpu_.threads = GetAvailableCpuCount();
    const auto backend = MakeCpuBackend(cpu_);
    NC_RETURN_IF_ERROR(ToUsageError(backend.status()));
    NC_ASSIGN_OR_RETURN(const auto probe, bench::RooflineProbe::Create(cpu_));
    if (!json_) {
      std::println("{:56} {:>9} {:>7} {:>8}  {}", "CPU kernels: " + (*backend)->device().name, "ms",
                   "spread", "Gelem/s", "fraction of the ceiling");
    }
    for (const std::string& spec : cases_) NC_RETURN_IF_ERROR(RunCase(spec, **backend, *probe));

    const auto [read, write, copy, flops] = bench::ComputeMedian(rooflines_);
    if (json_) {
      PrintJson({{"device", (*backend)->device().name},
                 {"ceilings", {{"read", read}, {"write", write}, {"copy", copy}, {"flops", flops}}},
                 {"cases", results_}});
    } else {
      std::println(
          "\nCeilings: read {:.1f} GB/s, write {:.1f} GB/s, copy {:.1f} GB/s, FMA {:.0f} GFLOP/s",
          read / 1e9, write / 1e9, copy / 1e9, flops / 1e9);
    }
    return absl::OkStatus();
  }

 private:
  absl::Status RunCase(const std::string& spec, Backend& backend, bench::RooflineProbe& probe) {
    const auto workload = bench::MakeWorkload(backend, *bench::ParseSpec(spec));
    NC_RETURN_IF_ERROR(ToUsageError(workload.status()));
    NC_ASSIGN_OR_RETURN(const bench::Measurement result,
                        bench::MeasureWorkload(*workload, probe, round_count_));
    const auto [min_seconds, bottleneck] = result.roofline.FindBottleneck(workload->cost);
    const double peak_fraction = min_seconds / result.seconds;
    rooflines_.push_back(result.roofline);
    results_.push_back({{"case", spec},
                        {"seconds", result.seconds},
                        {"spread", result.spread},
                        {"elements", workload->cost.elements},
                        {"ceiling", bottleneck},
                        {"share", peak_fraction}});
    if (!json_) {
      std::println("{:56} {:9.3f} {:6.0f}% {:8.2f}  {:3.0f}% of {}", spec, result.seconds * 1e3,
                   result.spread * 100, workload->cost.elements / result.seconds / 1e9,
                   peak_fraction * 100, bottleneck);
      std::fflush(stdout);
    }
    return absl::OkStatus();
  }

  std::vector<std::string> cases_;
  CpuOptions cpu_;
  std::vector<const CLI::Option*> kernel_options_;
  LoadGenerator load_generator_;
  int round_count_ = 9;
  bool json_ = false;
  std::vector<bench::Roofline> rooflines_;
  Json results_ = Json::array();
};

}  // namespace

std::unique_ptr<Command> MakeBenchCommand() { return std::make_unique<BenchCommand>(); }

}  // namespace narrowcast::cli

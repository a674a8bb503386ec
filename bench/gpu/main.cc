// For each case, prints a tab-separated line: seconds per call, tensor bytes, device name and case.
// Calls use either host memory, including transfers, or device memory. narrowcast/bench/spec.h
// defines the syntax of a case.
#include <algorithm>
#include <array>
#include <cstdio>
#include <string_view>

#include "absl/strings/str_format.h"
#include "device_timer.h"
#include "narrowcast/bench/measure.h"
#include "narrowcast/device.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::bench {
namespace {

absl::StatusOr<Timing> TimeOnHost(Backend& backend, const Spec& spec) {
  NC_ASSIGN_OR_RETURN(const Workload workload, MakeWorkload(backend, spec));
  std::array<double, 5> samples;
  for (double& sample : samples) {
    NC_ASSIGN_OR_RETURN(sample, SampleSeconds(workload));
  }
  std::ranges::sort(samples);
  return Timing{samples[samples.size() / 2],
                static_cast<int64_t>(workload.cost.read_bytes + workload.cost.written_bytes)};
}

absl::StatusOr<Timing> TimeCase(Backend& backend, bool on_host, std::string_view text) {
  NC_ASSIGN_OR_RETURN(const Spec spec, ParseSpec(text));
  if (on_host) return TimeOnHost(backend, spec);
  auto* gpu = dynamic_cast<CudaBackend*>(&backend);
  if (gpu == nullptr) {
    return absl::InvalidArgumentError("memory kind `device` requires a GPU; use `host`");
  }
  return TimeOnDevice(*gpu, spec);
}

// Returns the exit status. A case that fails does not stop the others.
absl::StatusOr<int> RunBenchmarks(std::string_view device, bool on_host,
                                  absl::Span<char* const> cases) {
  DeviceOptions options;
  NC_ASSIGN_OR_RETURN(options.spec, ParseDevice(device));
  options.use_wgmma = std::string_view(cases.front()) != "--mma-sync";
  NC_ASSIGN_OR_RETURN(const OpenedDevice opened, OpenDevice(options));
  const std::string name = opened.backend->device().name;
  int exit_status = 0;
  for (const char* text : cases.subspan(options.use_wgmma ? 0 : 1)) {
    if (const absl::StatusOr<Timing> timing = TimeCase(*opened.backend, on_host, text);
        timing.ok()) {
      absl::PrintF("%g\t%d\t%s\t%s\n", timing->seconds, timing->bytes, name, text);
      std::fflush(stdout);
    } else {
      absl::FPrintF(stderr, "gpu_bench: %s: %s\n", text, timing.status().message());
      exit_status = 1;
    }
  }
  return exit_status;
}

}  // namespace
}  // namespace narrowcast::bench

int main(int argc, char** argv) {
  if (argc == 2 && std::string_view(argv[1]) == "formats") {
    for (const narrowcast::Format& format : narrowcast::kFormats) std::puts(format.name);
    return 0;
  }
  const std::string_view memory = argc > 3 ? argv[2] : "";
  if (memory != "host" && memory != "device") {
    std::fputs(
        "usage: gpu_bench cpu|cuda[:N]|auto host|device [--mma-sync] CASE...\n"
        "       gpu_bench formats\n",
        stderr);
    return 2;
  }
  const absl::StatusOr<int> exit_status = narrowcast::bench::RunBenchmarks(
      argv[1], memory == "host", absl::MakeSpan(argv + 3, argv + argc));
  if (!exit_status.ok()) absl::FPrintF(stderr, "gpu_bench: %s\n", exit_status.status().message());
  return exit_status.value_or(1);
}

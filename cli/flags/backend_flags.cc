#include "cli/flags/backend_flags.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "narrowcast/device.h"
#include "narrowcast/platform/cgroup_limits.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::cli {
namespace {

constexpr int kMaxThreads = 1024;

// With a single worker, a short call would wait behind a long one.
constexpr int kMinCpuWorkers = 2;
// Lets an upload, a kernel and a download overlap while a fourth call is being staged.
constexpr int kMinGpuWorkers = 4;

}  // namespace

void BackendFlags::AddFlags(CLI::App& app) {
  options_ = {
      app.add_option("--device", device_, "auto (a GPU if one is usable), cpu, cuda or cuda:N"),
      app.add_option("--threads", cpu_.threads, "CPU threads for the kernels; 0 uses all CPUs"),
      app.add_option("--cpu-level", cpu_.level,
                     "An instruction set, such as avx2; implies the CPU (default: the fastest)")};
}

bool BackendFlags::IsAnySetOnCommandLine() const {
  return std::ranges::any_of(options_, IsSetOnCommandLine);
}

absl::StatusOr<std::unique_ptr<Backend>> BackendFlags::CreateBackend(
    std::function<void(const absl::Status&)> on_lost) {
  if (cpu_.threads < 0 || cpu_.threads > kMaxThreads) {
    return MakeUsageError(
        absl::StrFormat("--threads must be from 1 to %d, got %d", kMaxThreads, cpu_.threads));
  }
  absl::StatusOr<DeviceSpec> spec = ParseDevice(device_);
  NC_RETURN_IF_ERROR(ToUsageError(spec.status()));
  if (!cpu_.level.empty()) {
    if (spec->kind == DeviceSpec::Kind::kCuda) {
      return MakeUsageError("--cpu-level cannot be combined with --device cuda");
    }
    spec->kind = DeviceSpec::Kind::kCpu;
  }

  absl::StatusOr<OpenedDevice> opened = OpenDevice({*spec, cpu_, std::move(on_lost)});
  NC_RETURN_IF_ERROR(ToUsageError(opened.status()));
  if (!opened->gpu_status.ok()) {
    fallback_ =
        absl::IsFailedPrecondition(opened->gpu_status) ? Fallback::kNoGpu : Fallback::kGpuFailed;
    spdlog::log(fallback_ == Fallback::kNoGpu ? spdlog::level::info : spdlog::level::err,
                "no GPU is in use: {}", opened->gpu_status.message());
  }
  const bool on_gpu = opened->backend->device().kind == "cuda";
  worker_count_ = std::max(on_gpu ? kMinGpuWorkers : kMinCpuWorkers,
                           cpu_.threads > 0 ? cpu_.threads : GetAvailableCpuCount());
  bank_memory_bytes_ = opened->bank_memory_bytes;
  return std::move(opened->backend);
}

void BackendFlags::ConfigureServer(ServerOptions& options) const {
  options.workers = worker_count_;
  options.solver_threads = cpu_.threads;
  options.solver_cpu_level = cpu_.level;
  options.fallback = fallback_;
  if (options.bank_memory_bytes == 0) options.bank_memory_bytes = bank_memory_bytes_;
}

}  // namespace narrowcast::cli

// Selects a backend and runs its self-test.
#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "narrowcast/backend.h"
#include "narrowcast/cpu_backend.h"

namespace narrowcast {

struct DeviceSpec {
  enum class Kind { kAuto, kCpu, kCuda };

  Kind kind = Kind::kAuto;
  int gpu_index = 0;
};

// Accepts "auto", "cpu", "cuda" or "cuda:N". Returns INVALID_ARGUMENT for any other text.
absl::StatusOr<DeviceSpec> ParseDevice(std::string_view text);

struct DeviceOptions {
  DeviceSpec spec;
  CpuOptions cpu;
  // Called once, by the call that detects it, if a GPU loses its context after passing the
  // self-test. Recovery requires a new process.
  std::function<void(const absl::Status&)> on_lost;
  bool use_wgmma = true;  // See CudaOptions.
};

struct OpenedDevice {
  std::unique_ptr<Backend> backend;
  // Why `auto` fell back to the CPU: FAILED_PRECONDITION if there is no supported GPU, or another
  // error if a GPU failed. OK if a GPU is in use or none was requested.
  absl::Status gpu_status;
  // GPU memory available for banks, excluding a reserve for calls and uploads. 0 for the CPU.
  int64_t bank_memory_bytes = 0;
};

// Returns a backend that passed RunSelfTest. Only `auto` falls back to the CPU if the GPU fails.
// With a GPU, `auto` still runs the codec calls that the CPU finishes sooner; see codec_router.h.
absl::StatusOr<OpenedDevice> OpenDevice(const DeviceOptions& options = {});

// Runs known-answer tests on each kernel family. Returns INTERNAL, naming the test that failed.
absl::Status RunSelfTest(Backend& backend);

}  // namespace narrowcast

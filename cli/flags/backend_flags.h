// The flags that select and create a backend.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cli/commands/command.h"
#include "narrowcast/backend.h"
#include "narrowcast/cpu_backend.h"
#include "narrowcast/server.h"

namespace narrowcast::cli {

class BackendFlags {
 public:
  void AddFlags(CLI::App& app);

  bool IsAnySetOnCommandLine() const;

  // Returns a backend that has passed its self-test. See DeviceOptions for `on_lost`.
  absl::StatusOr<std::unique_ptr<Backend>> CreateBackend(
      std::function<void(const absl::Status&)> on_lost = nullptr);

  // Sets the server options that depend on the backend. Call it after CreateBackend.
  void ConfigureServer(ServerOptions& options) const;

 private:
  std::vector<const CLI::Option*> options_;
  std::string device_ = "auto";
  CpuOptions cpu_;
  int worker_count_ = 0;
  Fallback fallback_ = Fallback::kNone;
  int64_t bank_memory_bytes_ = 0;
};

}  // namespace narrowcast::cli

#include <cstdio>
#include <optional>
#include <print>

#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "cli/commands/command.h"
#include "cli/flags/credential_flags.h"
#include "cli/flags/units.h"
#include "narrowcast/client.h"
#include "narrowcast/server.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::cli {
namespace {

// Replaces a wildcard host with the loopback address.
std::string ToDialAddress(std::string_view address) {
  if (absl::ConsumePrefix(&address, "0.0.0.0:") || absl::ConsumePrefix(&address, "[::]:")) {
    return absl::StrFormat("127.0.0.1:%s", address);
  }
  return std::string(address);
}

class HealthCommand : public Command {
 public:
  void AddFlags(CLI::App& app) override {
    health_flag_ = app.add_option("--health", health_address_, "The address of `serve --health`");
    server_flag_ = app.add_option("--server", server_address_, "Otherwise, host:port or unix:PATH");
    app.add_option("--service", service_,
                   "liveness, or weights (no served file has changed); the default is readiness");
    AddDurationFlag(app, "--timeout", timeout_, "The timeout of the health check");
    credential_flags_.AddTlsFlags(app);
  }

  absl::Status Run() override {
    if (IsSetOnCommandLine(health_flag_) && IsSetOnCommandLine(server_flag_)) {
      return MakeUsageError("--health and --server are mutually exclusive");
    }
    if (timeout_ <= absl::ZeroDuration()) return MakeUsageError("--timeout must be positive");
    NC_RETURN_IF_ERROR(ToUsageError(CheckService(service_)));
    std::println("SERVING");
    if (service_.empty() && CheckService(kWeightsService).message().contains("NOT_SERVING")) {
      std::println(stderr,
                   "warning: a file of the server's --weights has changed, so only its resident "
                   "tensors are served; send the server SIGHUP");
    }
    return absl::OkStatus();
  }

 private:
  absl::Status CheckService(std::string_view service) const {
    if (health_address_.empty() || IsSetOnCommandLine(server_flag_)) {
      return CheckHealth(ToDialAddress(server_address_), credential_flags_.GetTls(), timeout_,
                         service);
    }
    return CheckHealth(ToDialAddress(health_address_), std::nullopt, timeout_, service);
  }

  const CLI::Option* health_flag_ = nullptr;
  const CLI::Option* server_flag_ = nullptr;
  std::string service_;
  std::string health_address_;
  std::string server_address_ = kDefaultAddress;
  absl::Duration timeout_ = absl::Seconds(3);
  CredentialFlags credential_flags_;
};

}  // namespace

std::unique_ptr<Command> MakeHealthCommand() { return std::make_unique<HealthCommand>(); }

}  // namespace narrowcast::cli

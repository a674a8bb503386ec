// narrowcast serve
#include <spdlog/spdlog.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <print>
#include <stop_token>
#include <thread>
#include <vector>

#include "cli/commands/command.h"
#include "cli/commands/served_weights.h"
#include "cli/flags/backend_flags.h"
#include "cli/flags/credential_flags.h"
#include "cli/flags/units.h"
#include "cli/output/logging.h"
#include "narrowcast/platform/cgroup_limits.h"
#include "narrowcast/server.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::cli {
namespace {

// Each connection uses a descriptor, and the usual soft limit of 1024 is below --max-connections.
void RaiseDescriptorLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

sigset_t GetReloadSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGHUP);
  return signals;
}

// The memory limits exclude the executable, gRPC's buffers and the pages that malloc retains.
void WarnIfMemoryOvercommitted(const ServerOptions& options, bool banks_in_host_memory) {
  const int64_t usable_bytes = GetUsableMemoryBytes();
  const int64_t bank_bytes = banks_in_host_memory ? options.bank_memory_bytes : 0;
  if (bank_bytes <= usable_bytes - usable_bytes / 8 - options.work_memory_bytes) return;
  spdlog::warn(
      "bank memory ({} MiB) and work memory ({} MiB) exceed 7/8 of the usable {} MiB, so the "
      "server may run out of memory; lower --bank-memory or --work-memory",
      bank_bytes >> 20, options.work_memory_bytes >> 20, usable_bytes >> 20);
}

class ServeCommand : public Command {
 public:
  void AddFlags(CLI::App& app) override {
    app.add_option("--listen", options_.listen, "host:port or unix:PATH; repeatable");
    app.add_flag("--insecure", options_.insecure,
                 "Serve other users and hosts without TLS or without client authentication");
    app.add_option("--tls-cert", options_.tls_cert_file, "The server's certificate chain, as PEM");
    app.add_option("--tls-key", options_.tls_key_file, "The private key of --tls-cert");
    app.add_option("--client-ca", options_.client_ca_file,
                   "Require client certificates from this CA");
    app.add_option("--token-file", options_.token_file,
                   "Require a token from this file; overrides NARROWCAST_TOKEN");
    AddDurationFlag(app, "--refresh-time", options_.refresh_interval,
                    "The interval at which credential files are reloaded and --weights is checked");
    app.add_option("--health", options_.health, "A plaintext host:port for gRPC health checks");
    app.add_option("--metrics", options_.metrics, "A plaintext host:port for Prometheus");
    app.add_option("--weights", weights_flags_,
                   "A quantized checkpoint to serve by tensor name; repeatable; SIGHUP reloads it")
        ->type_name("[PREFIX=]PATH");
    app.add_flag("--preload", options_.preload,
                 "Load every tensor of --weights before reporting readiness");
    AddSizeFlag(app, "--bank-memory", options_.bank_memory_bytes,
                "The limit for resident banks (default: 1/2 of memory, or 3/4 of GPU memory)");
    AddSizeFlag(app, "--work-memory", options_.work_memory_bytes,
                "The limit for in-flight calls and uploads (default: 1/4 of memory)");
    AddSizeFlag(app, "--max-message", options_.max_message_bytes, "The maximum message size");
    app.add_option("--max-waiting-calls", options_.max_waiting_calls,
                   "Maximum calls waiting for memory, and for a worker");
    app.add_option("--max-elements", options_.max_elements, "Maximum elements per tensor");
    app.add_option("--max-banks", options_.max_banks, "Maximum resident banks");
    app.add_option("--max-streams", options_.max_streams,
                   "Maximum concurrent calls per connection");
    app.add_option("--max-connections", options_.max_connections,
                   "Maximum connections per address");
    AddDurationFlag(app, "--stall-time", options_.stall_timeout,
                    "The timeout for one message, and for an idle stream or region");
    AddDurationFlag(app, "--drain-delay", options_.drain_delay,
                    "How long new calls are accepted after SIGTERM");
    AddDurationFlag(app, "--drain-time", options_.drain_timeout,
                    "The timeout for in-flight calls after the drain delay");
    app.add_flag("--no-batching", no_batching_, "Disable the batching of small calls");
    app.add_flag("--no-shared-memory", no_shared_memory_,
                 "Disable shared memory regions and call sockets");
    app.add_option("--log-level", log_level_, "debug, info, warning, error or off");
    app.add_option("--log-format", log_format_, "text or json");
    backend_flags_.AddFlags(app);
  }

  absl::Status Run() override {
    NC_RETURN_IF_ERROR(ToUsageError(ConfigureLogging(log_level_, log_format_)));
    RaiseDescriptorLimit();
    umask(S_IRWXG | S_IRWXO);  // Keeps a socket file private between bind and chmod.

    // The signals are blocked before any thread starts, so that every thread inherits the mask.
    sigset_t stop_signals;
    sigemptyset(&stop_signals);
    sigaddset(&stop_signals, SIGTERM);
    sigaddset(&stop_signals, SIGINT);
    pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
    std::signal(SIGPIPE, SIG_IGN);  // A closed log pipe must not terminate the server.

    for (const std::string& text : weights_flags_) {
      if (!text.empty()) weights_.push_back(ParseWeightsArgument(text));
    }
    if (!weights_.empty()) {
      const sigset_t reload_signals = GetReloadSignals();
      pthread_sigmask(SIG_BLOCK, &reload_signals, nullptr);
      NC_ASSIGN_OR_RETURN(options_.weights, OpenWeights(weights_));
    }
    NC_ASSIGN_OR_RETURN(const std::shared_ptr<Backend> backend,
                        backend_flags_.CreateBackend([this](const absl::Status& status) {
                          spdlog::critical("{}", status.message());
                          device_lost_ = true;
                          kill(getpid(), SIGTERM);
                        }));
    backend_flags_.ConfigureServer(options_);
    options_.token = GetTokenFromEnvironment();
    options_.batching = !no_batching_;
    options_.shared_memory = !no_shared_memory_;
    NC_RETURN_IF_ERROR(ToUsageError(ResolveOptions(options_)));
    WarnIfMemoryOvercommitted(options_, backend->device().kind == "cpu");
    const absl::StatusOr<std::unique_ptr<Server>> server = Server::Start(backend, options_);
    NC_RETURN_IF_ERROR(ToUsageError(server.status()));
    spdlog::info("serving on {} ({})", backend->device().kind, backend->device().name);
    if (options_.insecure) spdlog::warn("--insecure: TLS and authentication are not required");
    for (const std::string& address : (*server)->addresses()) {
      std::println("listening on {}", address);
    }
    if (!options_.health.empty()) std::println("health on {}", (*server)->health_address());
    if (!options_.metrics.empty()) std::println("metrics on {}", (*server)->metrics_address());
    std::fflush(stdout);

    std::jthread weights_thread;
    if (!weights_.empty()) {
      weights_thread =
          std::jthread([&](const std::stop_token& stop) { ManageWeights(**server, stop); });
    }
    int signal = 0;
    sigwait(&stop_signals, &signal);
    pthread_sigmask(SIG_UNBLOCK, &stop_signals,
                    nullptr);  // A second signal terminates the process.
    spdlog::info("stopping after the in-flight calls finish");
    (*server)->Stop();
    weights_thread = {};
    NC_RETURN_IF_ERROR(preload_status_);
    if (device_lost_) return absl::UnavailableError("the GPU was lost; start the server again");
    return absl::OkStatus();
  }

 private:
  // Preloads the checkpoints, and then reloads them at each SIGHUP. It has its own thread, so that
  // SIGTERM takes effect meanwhile.
  void ManageWeights(Server& server, const std::stop_token& stop) {
    const std::stop_callback interrupt_wait(
        stop, [thread = pthread_self()] { pthread_kill(thread, SIGHUP); });
    if (const absl::Status status = options_.preload ? server.Preload() : absl::OkStatus();
        !status.ok()) {
      if (absl::IsCancelled(status)) return;
      preload_status_ = status;
      kill(getpid(), SIGTERM);
      return;
    }
    const sigset_t reload_signals = GetReloadSignals();
    for (int signal = 0; sigwait(&reload_signals, &signal) == 0 && !stop.stop_requested();) {
      const absl::Status status = server.ReplaceWeights(OpenWeights(weights_));
      if (status.ok()) {
        spdlog::info("reloaded the checkpoints");
      } else {
        spdlog::error("cannot reload the checkpoints; keeping the previous ones: {}",
                      status.message());
      }
    }
  }

  ServerOptions options_;
  std::vector<std::string> weights_flags_;
  std::vector<WeightsArgument> weights_;
  absl::Status preload_status_;
  bool no_batching_ = false;
  bool no_shared_memory_ = false;
  BackendFlags backend_flags_;
  std::string log_level_ = "info";
  std::string log_format_ = "text";
  std::atomic<bool> device_lost_ = false;
};

}  // namespace

std::unique_ptr<Command> MakeServeCommand() { return std::make_unique<ServeCommand>(); }

}  // namespace narrowcast::cli

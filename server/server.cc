#include "narrowcast/server.h"

#include <grpc/event_engine/event_engine.h>
#include <grpc/grpc.h>
#include <grpcpp/generic/callback_generic_service.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <optional>
#include <stop_token>
#include <system_error>
#include <thread>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "narrowcast/names.h"
#include "narrowcast/platform/cgroup_limits.h"
#include "narrowcast/platform/periodic_task.h"
#include "narrowcast/platform/thread_capacity.h"
#include "narrowcast/status_macros.h"
#include "narrowcast/wire/status.h"
#include "server/memory/heap_trimmer.h"
#include "server/metrics/metrics_collector.h"
#include "server/options.h"
#include "server/rpc/service.h"
#include "server/rpc/socket_service.h"

namespace narrowcast {
namespace server {
namespace {

constexpr char kServiceName[] = "narrowcast.v1.NarrowcastService";
// The connection of a peer whose handshake takes longer than this is closed.
constexpr int kHandshakeTimeoutMs = 20'000;
// The bytes that gRPC may buffer for a call that has not been admitted.
constexpr int kReadAheadBytes = 64 << 10;
// gRPC's memory allowance outside of calls, such as connection buffers.
constexpr int64_t kTransportBytes = 64 << 20;

void SetTransportLimits(const ServerOptions& options, grpc::ServerBuilder& builder) {
  builder.SetMaxReceiveMessageSize(static_cast<int>(options.max_message_bytes));
  // gRPC checks that limit against the length prefix, so it never buffers an oversized message.
  // Above the quota, it cancels calls.
  // Two budgets have wait queues, and each queue may reach twice `max_waiting_calls`.
  const int64_t read_ahead_bytes =
      4 * std::min<int64_t>(options.max_waiting_calls, INT32_MAX) * kReadAheadBytes;
  const int64_t request_bytes = std::min(options.work_memory_bytes, INT64_MAX / 4) +
                                std::min(GetStreamBufferBytes(options), INT64_MAX / 4) +
                                GetInfoBufferBytes(options);
  builder.SetResourceQuota(
      grpc::ResourceQuota().Resize(request_bytes + read_ahead_bytes + kTransportBytes));
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, kReadAheadBytes);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, options.max_streams);
  builder.AddChannelArgument(GRPC_ARG_MAX_ALLOWED_INCOMING_CONNECTIONS, options.max_connections);
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, kHandshakeTimeoutMs);
  // SO_REUSEPORT would let two servers bind one port without an error.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             wire::kKeepaliveMs / 2);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  // Keepalive pings detect a disconnected client, so that its memory is released.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 6 * wire::kKeepaliveMs);
}

absl::Status MakeListenError(std::string_view addresses, const char* flag) {
  return absl::UnavailableError(absl::StrFormat(
      "cannot listen on %s: the address is in use or cannot be bound; choose another with %s",
      Quote(addresses), flag));
}

// Starts a server that has the health service. Returns null if an address cannot be bound.
std::unique_ptr<grpc::Server> StartWithHealthService(grpc::ServerBuilder& builder) {
  static std::once_flag once;
  std::call_once(once, grpc::EnableDefaultHealthCheckService, true);
  // The engine's destructor waits forever for a thread that it failed to start, so it must not run.
  static const absl::NoDestructor<std::shared_ptr<grpc_event_engine::experimental::EventEngine>>
      engine(grpc_event_engine::experimental::GetDefaultEventEngine());
  return builder.BuildAndStart();
}

class GrpcServer final : public Server {
 public:
  GrpcServer(std::shared_ptr<Backend> backend, std::unique_ptr<Solver> solver,
             ServerOptions options)
      : backend_(std::move(backend)),
        solver_(std::move(solver)),
        options_(std::move(options)),
        banks_(options_.bank_memory_bytes, options_.max_banks),
        budget_(options_.work_memory_bytes, options_.max_waiting_calls,
                GetMaxLongLivedBytes(options_)),
        regions_(*backend_, budget_, options_.max_regions,
                 absl::ToChronoNanoseconds(options_.stall_timeout)),
        handler_context_{options_,
                         *backend_,
                         *solver_,
                         banks_,
                         backend_->device().kind == "cpu" ? banks_ : host_hessians_,
                         regions_,
                         weights_,
                         uploads_,
                         tickets_},
        queue_(options_.workers),
        batcher_(*backend_, options_.workers, options_.batching,
                 [this](int64_t call_count) { metrics_.CountBatch(call_count); }),
        watchdog_(absl::ToChronoNanoseconds(options_.stall_timeout)),
        service_(MakeService(service_context_)) {}

  ~GrpcServer() override {
    Stop();
    if (health_server_) health_server_->Shutdown(absl::ToChronoTime(absl::Now()));
  }

  absl::Status Open() {
    NC_ASSIGN_OR_RETURN(const std::vector<Address> addresses, ParseListenAddresses(options_));
    NC_RETURN_IF_ERROR(authenticator_.Load());
    if (const absl::Status status = options_.shared_memory ? regions_.Listen() : absl::OkStatus();
        !status.ok()) {
      spdlog::warn("clients cannot share memory: {}", status.message());
    }
    if (const absl::Status status = options_.shared_memory ? sockets_.Listen() : absl::OkStatus();
        !status.ok()) {
      spdlog::warn("clients cannot use call sockets: {}", status.message());
    }
    if (grpc_is_initialized() == 0) NC_RETURN_IF_ERROR(CheckGrpcThreadCapacity());
    NC_RETURN_IF_ERROR(Listen(addresses));
    if (!options_.health.empty()) NC_RETURN_IF_ERROR(ListenForHealth());
    if (!options_.metrics.empty()) NC_RETURN_IF_ERROR(ListenForMetrics());
    is_serving_ = true;
    if (options_.weights) {
      // It has its own thread, because a network file system can block it indefinitely.
      file_check_thread_ =
          StartPeriodicTask(absl::ToChronoNanoseconds(options_.refresh_interval), [this] {
            weights_.CheckFiles();
            UpdateHealth();
          });
    }
    refresh_thread_ = StartPeriodicTask(absl::ToChronoNanoseconds(options_.refresh_interval),
                                        [this] { authenticator_.Refresh(); });
    trim_thread_ = StartPeriodicTask(std::chrono::seconds(1), [this] {
      uploads_.RemoveExpired();
      heap_trimmer_.TrimIfIdle(metrics_.message_bytes());
    });
    return absl::OkStatus();
  }

  const std::vector<std::string>& addresses() const override { return addresses_; }
  const std::string& health_address() const override { return health_address_; }
  const std::string& metrics_address() const override { return metrics_address_; }

  ServerUsage usage() const override {
    const int64_t queued_calls = queue_.size() + batcher_.size();
    const int64_t long_lived_bytes = budget_.used_bytes(MemoryBudget::Lifetime::kLongLived);
    return {budget_.used_bytes(),       budget_.waiter_count(), queued_calls,
            banks_.used_bytes(),        regions_.size(),        long_lived_bytes,
            sockets_.connection_count()};
  }

  absl::Status Preload() override {
    NC_RETURN_IF_ERROR(weights_.Preload(stop_source_.get_token()));
    is_preloading_ = false;
    UpdateHealth();
    return absl::OkStatus();
  }

  absl::Status ReplaceWeights(
      absl::StatusOr<std::shared_ptr<const WeightSource>> weights) override {
    NC_RETURN_IF_ERROR(
        weights_.Replace(std::move(weights), options_.preload, stop_source_.get_token()));
    UpdateHealth();
    return absl::OkStatus();
  }

  void Stop() override {
    if (!server_) return;
    stop_source_.request_stop();
    const bool was_serving = is_serving_.exchange(false);
    server_->GetHealthCheckService()->Shutdown();
    if (health_server_) health_server_->GetHealthCheckService()->Shutdown();
    if (was_serving) absl::SleepFor(options_.drain_delay);
    watchdog_.Drain();
    sockets_.Drain();
    const absl::Time deadline = absl::Now() + options_.drain_timeout;
    server_->Shutdown(absl::ToChronoTime(deadline));
    sockets_.Stop(deadline);
  }

 private:
  // After Stop, gRPC keeps every status at NOT_SERVING.
  void UpdateHealth() {
    const std::lock_guard lock(health_mutex_);
    const bool are_files_unchanged = weights_.GetState().CountChangedCheckpoints() == 0;
    for (const grpc::Server* server : {server_.get(), health_server_.get()}) {
      if (server == nullptr) continue;
      grpc::HealthCheckServiceInterface& health = *server->GetHealthCheckService();
      health.SetServingStatus("", !is_preloading_);
      health.SetServingStatus(kServiceName, !is_preloading_);
      health.SetServingStatus(kLivenessService, true);
      health.SetServingStatus(kWeightsService, are_files_unchanged);
    }
  }

  absl::Status Listen(const std::vector<Address>& addresses) {
    grpc::ServerBuilder builder;
    SetTransportLimits(options_, builder);
    builder.RegisterService(service_.get());
    std::vector<int> ports(addresses.size());
    for (size_t i = 0; i < ports.size(); ++i) {
      builder.AddListeningPort(options_.listen[i],
                               addresses[i].is_unix_socket() ? grpc::InsecureServerCredentials()
                                                             : authenticator_.MakeTcpCredentials(),
                               &ports[i]);
    }
    const auto start_server = [&] { server_ = StartWithHealthService(builder); };
    if (std::ranges::any_of(addresses, &Address::is_unix_socket)) {
      RunWithOwnerOnlyUmask(start_server);  // gRPC listens on a socket as soon as it creates it.
    } else {
      start_server();
    }
    if (!server_) return MakeListenError(absl::StrJoin(options_.listen, ", "), "--listen");
    UpdateHealth();
    std::vector<TcpEndpoint> endpoints;
    for (size_t i = 0; i < ports.size(); ++i) {
      endpoints.append_range(addresses[i].ListEndpoints(ports[i]));
      NC_RETURN_IF_ERROR(addresses[i].RestrictToOwner());
      addresses_.push_back(addresses[i].FormatWithPort(ports[i]));
    }
    peer_authorizer_.SetListenEndpoints(std::move(endpoints));
    return absl::OkStatus();
  }

  absl::Status ListenForHealth() {
    NC_ASSIGN_OR_RETURN(const Address address, ParseTcpAddress(options_.health, "--health"));
    grpc::ServerBuilder builder;
    SetTransportLimits({.max_message_bytes = 1024, .max_waiting_calls = 0, .max_streams = 16},
                       builder);
    builder.RegisterCallbackGenericService(&unimplemented_service_);
    int port = 0;
    builder.AddListeningPort(options_.health, grpc::InsecureServerCredentials(), &port);
    health_server_ = StartWithHealthService(builder);
    if (!health_server_) return MakeListenError(options_.health, "--health");
    UpdateHealth();
    health_address_ = address.FormatWithPort(port);
    return absl::OkStatus();
  }

  absl::Status ListenForMetrics() {
    NC_ASSIGN_OR_RETURN(const Address address, ParseTcpAddress(options_.metrics, "--metrics"));
    metrics_listener_ = metrics_.Listen(options_.metrics, [this, start_time = absl::Now()] {
      return CollectMetrics(handler_context_, {usage(), is_serving_ && !is_preloading_, start_time,
                                               authenticator_.GetCertificateExpiry()});
    });
    if (!metrics_listener_) return MakeListenError(options_.metrics, "--metrics");
    metrics_address_ = address.FormatWithPort(metrics_listener_->port);
    return absl::OkStatus();
  }

  // Members may depend on those that are declared before them.
  const std::shared_ptr<Backend> backend_;
  const std::unique_ptr<Solver> solver_;
  const ServerOptions options_;
  Authenticator authenticator_{options_};
  PeerAuthorizer peer_authorizer_{options_};
  Metrics metrics_;
  BankStore banks_;
  BankStore host_hessians_{GetUsableMemoryBytes() / 2, options_.max_banks};  // With a GPU only.
  MemoryBudget budget_;
  MemoryBudget stream_budget_{GetStreamBufferBytes(options_), 0, GetStreamBufferBytes(options_)};
  MemoryBudget info_budget_{GetInfoBufferBytes(options_), options_.max_waiting_calls};
  RegionRegistry regions_;
  WeightCatalog weights_{options_.weights, *backend_, banks_, budget_};
  UploadRegistry uploads_{options_, budget_};
  SocketTickets tickets_{absl::ToChronoNanoseconds(options_.stall_timeout)};
  const HandlerContext handler_context_;
  WorkQueue queue_;
  Batcher batcher_;
  Watchdog watchdog_;
  const ServiceContext service_context_{
      handler_context_, authenticator_, peer_authorizer_, budget_,   stream_budget_,
      info_budget_,     queue_,         batcher_,         watchdog_, metrics_};
  const std::unique_ptr<grpc::Service> service_;
  SocketService sockets_{service_context_};
  grpc::CallbackGenericService unimplemented_service_;
  std::atomic<bool> is_serving_ = false;
  std::atomic<bool> is_preloading_ = options_.preload;
  std::stop_source stop_source_;
  std::mutex health_mutex_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<grpc::Server> health_server_;
  std::optional<Metrics::Listener> metrics_listener_;
  HeapTrimmer heap_trimmer_;
  std::jthread refresh_thread_;
  std::jthread file_check_thread_;
  std::jthread trim_thread_;
  std::vector<std::string> addresses_;
  std::string health_address_;
  std::string metrics_address_;
};

}  // namespace
}  // namespace server

absl::StatusOr<std::unique_ptr<Server>> Server::Start(std::shared_ptr<Backend> backend,
                                                      ServerOptions options) {
  NC_RETURN_IF_ERROR(ResolveOptions(options));
  NC_ASSIGN_OR_RETURN(std::unique_ptr<Solver> solver,
                      MakeSolver(*backend, {options.solver_threads, options.solver_cpu_level}));
  try {
    auto instance = std::make_unique<server::GrpcServer>(std::move(backend), std::move(solver),
                                                         std::move(options));
    NC_RETURN_IF_ERROR(instance->Open());
    return instance;
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "cannot start a thread: %s; raise the limit on processes (ulimit -u, pids.max) or on "
        "address space (ulimit -v)",
        error.what()));
  }
}

}  // namespace narrowcast

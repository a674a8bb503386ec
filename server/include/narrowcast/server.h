// The gRPC server.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "narrowcast/backend.h"
#include "narrowcast/weight_source.h"

namespace narrowcast {

inline constexpr char kDefaultAddress[] = "127.0.0.1:50051";

// Health services besides "" and the API's own, which report readiness. The first is SERVING from
// the start until Stop. The second is NOT_SERVING while a served file has changed since it was
// opened.
inline constexpr char kLivenessService[] = "liveness";
inline constexpr char kWeightsService[] = "weights";

// The reason why automatic device selection chose the CPU.
enum class Fallback { kNone, kNoGpu, kGpuFailed };

struct ServerOptions {
  // Each address is "host:port" or "unix:PATH". Port 0 selects an unused port.
  std::vector<std::string> listen = {kDefaultAddress};
  // Allows a non-loopback address without TLS or without client authentication. Unless it
  // is set, a server without a token or a client CA serves only its own user and root.
  bool insecure = false;
  // PEM files for TCP addresses. With `client_ca_file`, clients need a certificate from that CA.
  std::string tls_cert_file;
  std::string tls_key_file;
  std::string client_ca_file;
  // Every call except a health check needs a token from `token_file`, or from `token` if there is
  // no file. Both contain one token per line, of at least 16 characters.
  std::string token_file;
  std::string token;
  // The interval at which the four credential files are reloaded, and `weights` is checked.
  absl::Duration refresh_interval = absl::Seconds(10);
  // Optional plaintext, unauthenticated "host:port" addresses for health only and metrics only.
  std::string health;
  std::string metrics;
  Fallback fallback = Fallback::kNone;  // Only reported in the metrics.
  // The number of worker threads. Small linear calls have a separate pool of the same size. While
  // all workers are busy, each client that has none runs one call on a spare thread.
  int workers = 2;
  // The CpuOptions of the solver for the rule "calibrated", which runs on the CPU with any backend.
  int solver_threads = 0;
  std::string solver_cpu_level;
  // The maximum size of a request, and of the payloads of a response.
  int64_t max_message_bytes = int64_t{16} << 20;
  // The limit for in-flight calls, including uploads. 0 selects a quarter of the usable memory.
  int64_t work_memory_bytes = 0;
  // The limit for resident banks. 0 selects half of the usable memory.
  int64_t bank_memory_bytes = 0;
  // The maximum number of calls that wait for work memory, and of calls that wait for a worker.
  int64_t max_waiting_calls = 1024;
  int64_t max_elements = int64_t{1} << 34;  // Per tensor.
  int64_t max_banks = 65536;
  int max_streams = 256;       // Concurrent calls per connection.
  int max_connections = 4096;  // Per address.
  // Runs the small calls that are queued on the same weights as one multiplication.
  bool batching = true;
  // Accepts call sockets, and up to `max_regions` shared memory regions, from clients on this host.
  bool shared_memory = true;
  int64_t max_regions = 256;
  // A call is cancelled if its client takes longer than this to send or receive one message.
  // Streams and regions that are idle for this long are closed.
  absl::Duration stall_timeout = absl::Seconds(30);
  // How long Stop keeps accepting calls, so that a load balancer can detect the shutdown.
  absl::Duration drain_delay;
  // How long Stop then waits for in-flight calls.
  absl::Duration drain_timeout = absl::Seconds(10);
  // The tensors that calls can reference by name. May be null.
  std::shared_ptr<const WeightSource> weights;
  // Reports NOT_SERVING until Server::Preload has succeeded, and makes ReplaceWeights preload too.
  bool preload = false;
};

// Validates `options` and replaces its zero memory limits with this machine's defaults, as
// Server::Start does. Fails with INVALID_ARGUMENT, naming the command-line flag.
absl::Status ResolveOptions(ServerOptions& options);

// A snapshot of a server's resource usage. The first three fields are 0 when the server is idle.
struct ServerUsage {
  int64_t work_bytes;
  int64_t waiting_calls;  // Calls that wait for work memory.
  int64_t queued_calls;   // Calls that wait for a worker.
  int64_t bank_bytes;
  int64_t region_count;
  int64_t long_lived_bytes;  // Work memory of regions and open streams; not in `work_bytes`.
  int64_t socket_count;      // Open call sockets.
};

// Serves narrowcast.v1, with the standard health and reflection services. It is thread-safe, and
// logs to spdlog's default logger.
class Server {
 public:
  // Returns once the server is listening. Fails with INVALID_ARGUMENT for invalid or unsafe
  // options, with UNAVAILABLE for an address that cannot be bound, and with RESOURCE_EXHAUSTED if a
  // thread cannot be started.
  static absl::StatusOr<std::unique_ptr<Server>> Start(std::shared_ptr<Backend> backend,
                                                       ServerOptions options = {});

  // Calls Stop.
  virtual ~Server() = default;

  // Returns the `listen` addresses, with the ports that were bound.
  virtual const std::vector<std::string>& addresses() const = 0;

  // Each returns the bound address, or an empty string if the option was not set.
  virtual const std::string& health_address() const = 0;
  virtual const std::string& metrics_address() const = 0;

  virtual ServerUsage usage() const = 0;

  // Loads every tensor of `weights`, and then reports SERVING. Calls are served meanwhile. Fails
  // with RESOURCE_EXHAUSTED unless all tensors fit in bank memory, and with CANCELLED after Stop.
  virtual absl::Status Preload() = 0;

  // Replaces `weights`. Resident banks stay, and calls that set their ids continue to use them. If
  // the argument is an error or cannot be preloaded, keeps the current weights and returns the
  // error.
  virtual absl::Status ReplaceWeights(
      absl::StatusOr<std::shared_ptr<const WeightSource>> weights) = 0;

  // Sets the health status to NOT_SERVING. After `drain_delay`, rejects new calls, closes idle
  // streams, and cancels the calls that exceed `drain_timeout`. The health and metrics addresses
  // respond until the server is destroyed.
  virtual void Stop() = 0;
};

// Makes malloc retain freed pages, which avoids page faults in later calls. A server releases them
// after a few idle seconds. This is process-wide, so call it from main before any thread starts.
void ConfigureMalloc();

}  // namespace narrowcast

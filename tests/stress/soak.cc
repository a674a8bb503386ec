// Usage: soak CALLS. Overloads a server with mixed calls, cancellations, short deadlines, evictions
// and dropped connections. Each call must return the correct result or a documented status, and the
// server's resource usage must then return to its idle level.
#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/socket.h>

#include <atomic>
#include <mutex>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "tests/stress/soak_caller.h"
#include "tests/stress/soak_server.h"

namespace narrowcast::soak {
namespace {

constexpr int kCallerCount = 64;
constexpr int kConnectionCount = 8;
static_assert(kCallerCount >= 10 * kMaxWaitingCalls);

// The memory that may remain after the load: gRPC's thread stacks and the kernels' per-thread
// scratch. A sanitizer quarantines freed memory and detects leaks itself.
#ifdef NARROWCAST_SANITIZE
constexpr int64_t kMaxRetainedBytes = int64_t{1} << 40;
#else
constexpr int64_t kMaxRetainedBytes = 8 << 20;
#endif

// Shuts down one of this process's connections to `port`, without notifying gRPC.
bool DropConnection(int port, std::mt19937& random) {
  for (int attempt = 0; attempt < 200; ++attempt) {
    const FileDescriptor socket(fcntl(static_cast<int>(random() % 200), F_DUPFD_CLOEXEC, 0));
    sockaddr_in6 peer{};  // sockaddr_in has its port at the same offset.
    socklen_t length = sizeof(peer);
    if (getpeername(socket.get(), reinterpret_cast<sockaddr*>(&peer), &length) == 0 &&
        peer.sin6_family != AF_UNIX && ntohs(peer.sin6_port) == port) {
      return shutdown(socket.get(), SHUT_RDWR) == 0;
    }
  }
  return false;
}

ClientConnections OpenConnections(const std::string& address, const std::vector<Sample>& samples,
                                  int index) {
  const ClientOptions options{.connect_timeout = absl::Seconds(30),
                              .piece_bytes = index % 4 < 2 ? 128 << 10 : 0,
                              .shared_memory = index % 2 == 0,
                              .min_shared_bytes = 16 << 10,
                              .credentials = {kToken}};
  ClientConnections connections{
      Client::Connect(address, options).value(),
      client::Channel::Open(address, options.credentials, options.connect_timeout).value()};
  for (const Sample& sample : samples) {
    connections.banks.push_back(connections.client.Load(sample.weights).value());
    connections.down_banks.push_back(connections.client.Load(sample.down).value());
    connections.hessians.push_back(connections.client.LoadHessian(sample.hessian, "nvfp4").value());
  }
  return connections;
}

ResultCounts RunLoad(const ServerProcess& server, int64_t call_count, int64_t& peak_bytes) {
  const int port = server.GetStats().port;
  const std::string address = absl::StrCat("127.0.0.1:", port);
  const std::vector<Sample> samples =
      MakeSamples(OpenConnections(address, {}, 1).client, 2 * kMaxResidentBanks);
  std::vector<ClientConnections> connection_sets;
  connection_sets.reserve(kConnectionCount);
  for (int i = 0; i < kConnectionCount; ++i) {
    connection_sets.push_back(OpenConnections(address, samples, i));
  }

  std::vector<ResultCounts> caller_counts(kCallerCount);
  ResultCounts total_counts;
  {
    std::atomic<int64_t> remaining_calls = call_count;
    std::vector<std::jthread> callers(kCallerCount);
    for (int i = 0; i < kCallerCount; ++i) {
      callers[i] = std::jthread([&, i] {
        std::mt19937 random(i);
        while (remaining_calls-- > 0) {
          RunRandomCall(connection_sets[i % kConnectionCount], samples, random, caller_counts[i]);
        }
      });
    }
    std::mt19937 random(0);
    for (int64_t next_drop_threshold = call_count; remaining_calls > 0;
         absl::SleepFor(absl::Milliseconds(20))) {
      peak_bytes = std::max(peak_bytes, server.GetStats().resident_bytes);
      if (remaining_calls > next_drop_threshold || !DropConnection(port, random)) continue;
      ++total_counts["connections dropped"];
      next_drop_threshold = remaining_calls - 200;
    }
  }
  for (const ResultCounts& counts : caller_counts) {
    for (const auto& [result, count] : counts) total_counts[result] += count;
  }
  const ClientConnections& connections = connection_sets[0];
  for (size_t i = 0; i < samples.size(); ++i) {
    connections.client.DropBank(connections.banks[i].id()).IgnoreError();
    connections.client.DropBank(connections.down_banks[i].id()).IgnoreError();
    connections.client.DropHessian(connections.hessians[i]).IgnoreError();
  }
  return total_counts;
}

int RunSoakTest(int64_t call_count) {
  ServerProcess server;
  const ProcessStats idle_stats = server.GetStats();
  const absl::Time start_time = absl::Now();
  int64_t peak_bytes = 0;
  ResultCounts counts = RunLoad(server, call_count, peak_bytes);
  absl::PrintF("%d calls from %d callers in %.1f s\n", call_count, kCallerCount,
               absl::ToDoubleSeconds(absl::Now() - start_time));

  int failure_count = 0;
  const auto require = [&](bool condition, std::string_view requirement) {
    if (!condition) absl::PrintF("FAILED: %s\n", requirement);
    failure_count += !condition;
  };
  for (const auto& [result, count] : counts) {
    absl::PrintF("%8d  %s\n", count, result);
    require(!result.starts_with(kFailurePrefix),
            "each call returns the correct result or a documented status");
  }
  for (const char* result : {"raw cast: RESOURCE_EXHAUSTED", "incomplete upload: CANCELLED",
                             "quantize: DEADLINE_EXCEEDED", "mlp: OK", "calibrated quantize: OK",
                             "connections dropped"}) {
    require(counts[result] > 0, absl::StrCat("the load produces: ", result));
  }

  ProcessStats stats{};
  const auto is_usage_zero = [&] {
    const ServerUsage& usage = stats.usage;
    return usage.work_bytes + usage.waiting_calls + usage.queued_calls + usage.bank_bytes +
               usage.region_count + usage.socket_count + usage.long_lived_bytes ==
           0;
  };
  const auto is_memory_released = [&] {
    return stats.resident_bytes <= idle_stats.resident_bytes + kMaxRetainedBytes;
  };
  const absl::Time deadline = absl::Now() + absl::Seconds(20);
  do {
    absl::SleepFor(absl::Milliseconds(100));
    stats = server.GetStats();
  } while (absl::Now() < deadline && !(is_usage_zero() && is_memory_released() &&
                                       stats.descriptor_count <= idle_stats.descriptor_count));
  absl::PrintF("resident MiB: %.1f before, %.1f peak, %.1f after\n",
               idle_stats.resident_bytes / 0x1p20, peak_bytes / 0x1p20,
               stats.resident_bytes / 0x1p20);
  absl::PrintF("descriptors: %d before, %d after\n", idle_stats.descriptor_count,
               stats.descriptor_count);
  require(is_usage_zero(), "the server's queues and budgets are empty");
  require(is_memory_released(), "resident memory returns to the idle level");
  require(stats.descriptor_count <= idle_stats.descriptor_count,
          "the descriptor count returns to the idle level");
  require(server.Stop() == 0, "the server exits with status 0");
  return failure_count == 0 ? 0 : 1;
}

}  // namespace
}  // namespace narrowcast::soak

int main(int argc, char** argv) {
  return argc == 2 ? narrowcast::soak::RunSoakTest(std::stoll(argv[1])) : 2;
}

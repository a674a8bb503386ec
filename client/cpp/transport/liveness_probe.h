// Distinguishes a server that is slow from one that is suspended.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace grpc {
class Channel;
}

namespace narrowcast::client {

// Calls gRPC's health service, and returns whether the server is SERVING.
absl::StatusOr<bool> QueryHealth(const std::shared_ptr<grpc::Channel>& channel, absl::Time deadline,
                                 std::string_view service = "");

// Queries the health service on a new connection, since the client's own connection may be behind a
// blocked write, during which gRPC sends no keepalive ping. Thread-safe.
class LivenessProbe {
 public:
  using OpenChannel = std::function<std::shared_ptr<grpc::Channel>(absl::Duration connect_timeout)>;

  // `interval` is both the wait that precedes a probe and the probe's timeout.
  LivenessProbe(absl::Duration interval, OpenChannel open_channel)
      : interval_(interval), open_channel_(std::move(open_channel)) {}

  // Runs a probe if one is due for an RPC that has been waiting since `wait_start`, and returns
  // whether it timed out. Never blocks past `deadline`.
  bool DetectSuspendedServer(absl::Time wait_start, absl::Time deadline);

  // The number of probes that have timed out.
  int64_t timeout_count() const { return timeout_count_; }

 private:
  const absl::Duration interval_;
  const OpenChannel open_channel_;
  std::atomic<int64_t> timeout_count_ = 0;
  std::mutex mutex_;  // Held during a probe.
  absl::Time last_probe_time_ = absl::InfinitePast();
};

}  // namespace narrowcast::client

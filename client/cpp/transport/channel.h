// A gRPC channel to one server, with its credentials.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/cpp/transport/liveness_probe.h"
#include "client/cpp/transport/socket_tracker.h"
#include "narrowcast/credentials.h"

namespace grpc {
class Channel;
class ClientContext;
class CompletionQueue;
}  // namespace grpc

namespace narrowcast::client {

// Thread-safe. Copies share the connection.
class Channel {
 public:
  // The channel connects on its first RPC. Fails with INVALID_ARGUMENT for a malformed address,
  // unusable credentials, or a token that would be sent in plaintext beyond loopback.
  static absl::StatusOr<Channel> Open(std::string_view address, const Credentials& credentials,
                                      absl::Duration connect_timeout);

  const std::shared_ptr<grpc::Channel>& get() const { return channel_; }
  absl::Duration connect_timeout() const { return connect_timeout_; }

  // Adds the bearer token, if any. Every RPC needs this.
  void Authorize(grpc::ClientContext& context) const;

  // Calls `try_wait`, which may block until its argument, until it returns true. Returns false if
  // `deadline` passes first. If the server is found to be suspended during the wait, shuts down the
  // channel's socket, which fails every RPC with UNAVAILABLE.
  bool WaitUntilDeadline(absl::Time deadline, absl::FunctionRef<bool(absl::Time)> try_wait) const;

  // The number of times that a wait has found the server to be suspended.
  int64_t suspension_count() const { return probe_->timeout_count(); }

  // Waits likewise, but until `try_wait` returns true. If it is still blocked 200 ms after
  // `deadline`, shuts down the channel's socket if that is full.
  void WaitUntilDone(absl::Time deadline, absl::FunctionRef<bool(absl::Time)> try_wait) const;

  // Waits likewise for an event of `queue`. `tag` is null once the queue is shut down and empty.
  struct Event {
    void* tag = nullptr;
    bool ok = false;
  };
  Event WaitForEvent(grpc::CompletionQueue& queue, absl::Time deadline) const;

  // Returns UNAVAILABLE with the likely cause of `error`, which gRPC's message rarely states.
  absl::Status MakeUnavailableError(const absl::Status& error) const;

 private:
  std::string DiagnoseError(std::string_view message) const;

  std::string address_;
  std::string authorization_;
  absl::Duration connect_timeout_;
  bool encrypted_ = false;
  bool has_certificate_ = false;
  std::shared_ptr<SocketTracker> sockets_ = std::make_shared<SocketTracker>();
  std::shared_ptr<LivenessProbe> probe_;
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace narrowcast::client

// Call sockets to a server on this host. The schema has the protocol at CreateSocketTicketRequest.
#pragma once

#include <unistd.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "client/cpp/transport/region_pool.h"
#include "client/cpp/transport/rpc.h"

namespace narrowcast::client {

class CallSocket;

// Each socket carries one call at a time. Thread-safe.
class SocketPool {
 public:
  explicit SocketPool(const Channel& channel);  // `channel` must outlive the pool.
  ~SocketPool();

  // Returns false if a call would neither find a socket nor try to open one.
  bool is_active() const { return socket_count_ > 0 || backoff_.has_expired(); }

  // Returns OK, DEADLINE_EXCEEDED or INVALID_ARGUMENT. Returns std::nullopt if the caller must use
  // gRPC, which may reach another replica. `output_bytes` is the size of the response's payloads.
  std::optional<absl::Status> SendRequest(const Message& request, Message& response,
                                          int64_t output_bytes, absl::Time deadline);

 private:
  std::unique_ptr<CallSocket> AcquireSocket(absl::Time deadline);  // May return null.
  std::unique_ptr<CallSocket> OpenSocket(absl::Time deadline);
  void ReleaseSocket(std::unique_ptr<CallSocket> socket);  // Null if the socket has ended.

  const Channel& channel_;
  const pid_t process_id_ = getpid();  // A forked child must not use its parent's sockets.
  std::atomic<int64_t> max_packet_bytes_;
  std::atomic<int> socket_count_ = 0;  // It includes those that are being opened.
  std::atomic<int> caller_count_ = 0;
  RetryBackoff backoff_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<CallSocket>> idle_sockets_;  // Guarded by `mutex_`.
};

}  // namespace narrowcast::client

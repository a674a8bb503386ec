// Transfers the identity of an authenticated gRPC call to a call socket.
#pragma once

#include <chrono>
#include <deque>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "server/rpc/caller.h"

namespace narrowcast::server {

// A ticket is a secret that is valid once, and for a limited time. A client therefore never sends
// its token to a socket, and needs valid credentials for each new socket. This class is
// thread-safe.
class SocketTickets {
 public:
  using Clock = std::chrono::steady_clock;

  explicit SocketTickets(Clock::duration lifetime) : lifetime_(lifetime) {}

  // The name is empty if the server has no call sockets. Set it before other threads use this.
  const std::string& socket_name() const { return socket_name_; }
  void set_socket_name(std::string name) { socket_name_ = std::move(name); }

  std::string Create(const Caller& caller);

  // Fails with UNAUTHENTICATED for a ticket that is unknown, used or expired.
  absl::StatusOr<Caller> Redeem(std::string_view ticket);

 private:
  struct Entry {
    std::string ticket;
    Caller caller;
    Clock::time_point expiry_time;
  };

  const Clock::duration lifetime_;
  std::string socket_name_;
  std::mutex mutex_;
  std::deque<Entry> entries_;  // The oldest is first.
};

}  // namespace narrowcast::server

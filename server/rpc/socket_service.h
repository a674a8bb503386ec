// Serves small calls on unix sockets, without gRPC.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <stop_token>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/rpc/call_runner.h"
#include "server/rpc/packet_listener.h"

namespace narrowcast::server {

class SocketConnection;

// One thread accepts connections and detects their end. Each connection with a valid ticket has a
// thread of its own. This class is thread-safe once Listen has returned.
class SocketService {
 public:
  // `context` must outlive the service.
  explicit SocketService(const ServiceContext& context);
  ~SocketService() { Stop(absl::InfinitePast()); }

  // Starts accepting connections. Call this at most once, before any ticket is created.
  absl::Status Listen();

  // Rejects new connections, and closes each existing one after its current call. The watchdog
  // closes the idle ones.
  void Drain() { is_draining_ = true; }

  // Drains, cancels the calls that are running at `deadline`, and waits for all of them to end.
  void Stop(absl::Time deadline);

  int64_t connection_count() const;

 private:
  using Connections = std::vector<std::shared_ptr<SocketConnection>>;

  void RunPollLoop(const std::stop_token& stop);
  void OpenConnection(FileDescriptor socket, Connections& connections);
  absl::StatusOr<Caller> ReceiveTicket(const FileDescriptor& socket);
  absl::Status StartThread(const std::shared_ptr<SocketConnection>& connection);

  const ServiceContext& context_;
  std::vector<Method> methods_;
  PacketListener listener_;
  std::atomic<bool> is_draining_ = false;
  mutable std::mutex mutex_;
  std::condition_variable connection_ended_;
  int64_t thread_count_ = 0;  // Of connections. Guarded by `mutex_`.
  std::once_flag stop_flag_;
  std::jthread poll_thread_;
};

}  // namespace narrowcast::server

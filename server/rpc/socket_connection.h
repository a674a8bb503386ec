// One call socket; see CreateSocketTicketRequest in the schema.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>

#include "narrowcast/platform/file_descriptor.h"
#include "server/rpc/call_runner.h"

namespace narrowcast::server {

// Returns the response packet of an error.
std::string MakeErrorPacket(const absl::Status& status);

// Runs the calls of one connection in sequence. A call that need not wait for a worker or a batch
// runs on the connection's thread.
class SocketConnection final : private CallRunner {
 public:
  // `methods` is indexed by SocketMethod minus 1.
  SocketConnection(const ServiceContext& context, Caller caller, std::span<const Method> methods,
                   FileDescriptor socket);
  ~SocketConnection() override = default;

  const FileDescriptor& socket() const { return socket_; }

  // Applies the credentials and the limits of an open stream.
  absl::Status Admit();

  // Sends the response to the ticket, and then serves calls until the connection ends, or until
  // `is_draining` is true after a call.
  void Serve(const std::atomic<bool>& is_draining);

  // Cancels the current call and ends the connection. It is thread-safe.
  void Close();

 private:
  // Sets `response_`. `packet_bytes` exceeds the size of `packet` if that was truncated.
  void RunCall(std::string_view packet, int64_t packet_bytes);
  bool SendResponse();

  absl::StatusOr<int64_t> SerializeResponse(const google::protobuf::MessageLite& response) override;
  void OnResponse() override;
  void OnError(const absl::Status& status) override;

  const std::span<const Method> methods_;
  const FileDescriptor socket_;
  Watchdog::Timer stall_timer_;
  std::string response_;
  std::mutex mutex_;
  std::condition_variable response_ready_;
  bool has_response_ = false;  // Guarded by `mutex_`.
};

}  // namespace narrowcast::server

#include "server/rpc/socket_service.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <system_error>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "narrowcast/element_error.h"
#include "narrowcast/platform/unix_socket.h"
#include "narrowcast/status_macros.h"
#include "server/rpc/socket_connection.h"

namespace narrowcast::server {
namespace {

void RejectConnection(const FileDescriptor& socket, const absl::Status& status) {
  spdlog::debug("rejected a call socket: {}", status.message());
  SendPacket(socket, MakeErrorPacket(status)).IgnoreError();
}

}  // namespace

SocketService::SocketService(const ServiceContext& context) : context_(context) {
  // These are in the order of SocketMethod, and share their metrics with the gRPC methods.
  for (const auto& [name, make_handler] : {std::pair("PlanarLinear", &MakeLinearHandler),
                                           {"Mlp", &MakeMlpHandler},
                                           {"Quantize", &MakeQuantizeHandler},
                                           {"Dequantize", &MakeDequantizeHandler},
                                           {"Cast", &MakeCastHandler}}) {
    methods_.push_back({name, make_handler, context.metrics.AddMethod(name)});
  }
}

absl::Status SocketService::Listen() {
  NC_RETURN_IF_ERROR(listener_.Listen());
  context_.handler_context.tickets.set_socket_name(listener_.name());
  poll_thread_ = std::jthread([this](const std::stop_token& stop) { RunPollLoop(stop); });
  return absl::OkStatus();
}

void SocketService::Stop(absl::Time deadline) {
  std::call_once(stop_flag_, [&] {
    Drain();
    const auto have_threads_ended = [this] { return thread_count_ == 0; };
    std::unique_lock lock(mutex_);
    connection_ended_.wait_for(
        lock, absl::ToChronoNanoseconds(std::max(deadline - absl::Now(), absl::ZeroDuration())),
        have_threads_ended);
    lock.unlock();
    poll_thread_.request_stop();
    listener_.Interrupt();
    if (poll_thread_.joinable()) poll_thread_.join();
    lock.lock();
    connection_ended_.wait(lock, have_threads_ended);
  });
}

int64_t SocketService::connection_count() const {
  const std::lock_guard lock(mutex_);
  return thread_count_;
}

// A connection's thread may be computing, so this thread detects that its client has disconnected.
void SocketService::RunPollLoop(const std::stop_token& stop) {
  Connections connections;
  while (!stop.stop_requested()) {
    std::vector<pollfd> poll_entries;
    for (const auto& connection : connections) {
      poll_entries.push_back({connection->socket().get(), POLLRDHUP});
    }
    listener_.AppendPollEntries(poll_entries);
    if (poll(poll_entries.data(), poll_entries.size(), -1) < 0) continue;
    auto event = poll_entries.begin();
    for (std::shared_ptr<SocketConnection>& connection : connections) {
      if ((event++)->revents != 0) std::exchange(connection, nullptr)->Close();
    }
    std::erase(connections, nullptr);
    listener_.HandleEvents({event, poll_entries.end()}, [&](FileDescriptor socket) {
      OpenConnection(std::move(socket), connections);
    });
  }
  for (const auto& connection : connections) connection->Close();
}

void SocketService::OpenConnection(FileDescriptor socket, Connections& connections) {
  absl::StatusOr<Caller> caller = ReceiveTicket(socket);
  if (!caller.ok()) return RejectConnection(socket, caller.status());
  auto connection =
      std::make_shared<SocketConnection>(context_, *std::move(caller), methods_, std::move(socket));
  absl::Status status = connection->Admit();
  if (status.ok()) status = StartThread(connection);
  if (!status.ok()) return RejectConnection(connection->socket(), status);
  connections.push_back(std::move(connection));
}

absl::StatusOr<Caller> SocketService::ReceiveTicket(const FileDescriptor& socket) {
  NC_ASSIGN_OR_RETURN(const Packet packet, ReceivePacket(socket));
  NC_ASSIGN_OR_RETURN(Caller caller, context_.handler_context.tickets.Redeem(packet.bytes));
  if (is_draining_) return absl::UnavailableError("the server is stopping");
  const int max_count = context_.handler_context.options.max_connections;
  if (connection_count() < max_count) return caller;
  return MakeBusyError(absl::StrFormat(
      "the server is at its limit of %d call sockets; use gRPC, or raise --max-connections",
      max_count));
}

// Stop waits for `thread_count_` to reach 0, so a thread uses no member after it has decremented
// that.
absl::Status SocketService::StartThread(const std::shared_ptr<SocketConnection>& connection) {
  const std::lock_guard lock(mutex_);
  try {
    std::thread([this, connection = connection]() mutable {
      std::exchange(connection, nullptr)->Serve(is_draining_);
      const std::lock_guard end_lock(mutex_);
      --thread_count_;
      connection_ended_.notify_all();
    }).detach();
  } catch (const std::system_error& error) {
    return MakeBusyError(absl::StrFormat("cannot start a thread: %s; use gRPC", error.what()));
  }
  ++thread_count_;
  return absl::OkStatus();
}

}  // namespace narrowcast::server

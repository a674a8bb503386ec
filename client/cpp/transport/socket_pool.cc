#include "client/cpp/transport/socket_pool.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <string>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "narrowcast/platform/unix_socket.h"
#include "narrowcast/wire/messages.h"
#include "narrowcast/wire/status.h"

namespace narrowcast::client {
namespace {

constexpr int kMaxSockets = 32;
// A packet of this size fits in the default send buffer of a socket.
constexpr int64_t kMaxCallPacketBytes = 200 << 10;
constexpr int64_t kResponseOverheadBytes = 1024;
constexpr absl::Duration kHandshakeTimeout = absl::Seconds(1);
// A thread wakeup is a large part of the latency of such a fast call, so a single caller polls.
constexpr absl::Duration kMaxSocketPollTime = absl::Microseconds(200);

v1::SocketMethod GetSocketMethod(const Message& request) {
  const auto* type = request.GetDescriptor();
  if (type == v1::PlanarLinearRequest::descriptor()) return v1::SOCKET_METHOD_PLANAR_LINEAR;
  if (type == v1::MlpRequest::descriptor()) return v1::SOCKET_METHOD_MLP;
  if (type == v1::QuantizeRequest::descriptor()) return v1::SOCKET_METHOD_QUANTIZE;
  if (type == v1::DequantizeRequest::descriptor()) return v1::SOCKET_METHOD_DEQUANTIZE;
  if (type == v1::CastRequest::descriptor()) return v1::SOCKET_METHOD_CAST;
  return v1::SOCKET_METHOD_UNSPECIFIED;
}

std::optional<absl::Status> ParseResponsePacket(std::string_view packet, Message& response) {
  const auto code = static_cast<absl::StatusCode>(packet.front());
  packet.remove_prefix(1);
  if (code == absl::StatusCode::kOk && response.ParseFromString(packet)) return absl::OkStatus();
  v1::SocketError error;
  if (code != absl::StatusCode::kInvalidArgument || !error.ParseFromString(packet)) return {};
  absl::Status status(code, error.message());
  for (const auto& [key, value] : error.trailers()) wire::ApplyTrailer(key, value, status);
  return status;
}

}  // namespace

class CallSocket {
 public:
  CallSocket(const Channel& channel, FileDescriptor socket)
      : channel_(channel), socket_(std::move(socket)) {}

  char* buffer() { return buffer_.get(); }  // It has kMaxCallPacketBytes.

  // Returns false if the server has closed the socket.
  bool Send(std::string_view packet) const {
    return send(socket_.get(), packet.data(), packet.size(), MSG_NOSIGNAL) >= 0;
  }

  // Returns a view of `buffer()`. It is empty after `deadline`, if the socket has ended, or if the
  // server is suspended. The call is then cancelled, and the socket must be destroyed.
  std::string_view Receive(absl::Time deadline, bool is_only_caller) {
    const absl::Time start_time = absl::Now();
    const absl::Time poll_deadline = start_time + kMaxSocketPollTime;
    ssize_t length = -1;
    const auto try_receive = [&] {
      length = recv(socket_.get(), buffer(), kMaxCallPacketBytes, MSG_DONTWAIT);
      return length >= 0 || (errno != EAGAIN && errno != EINTR);
    };
    bool is_done = false;
    while (is_only_caller && last_call_was_fast_ && !is_done && absl::Now() < poll_deadline) {
      std::this_thread::yield();
      is_done = try_receive();
    }
    if (!is_done) {
      const int64_t suspension_count = channel_.suspension_count();
      channel_.WaitUntilDeadline(deadline, [&](absl::Time wait_deadline) {
        return channel_.suspension_count() != suspension_count ||
               (socket_.IsReadable(wait_deadline - absl::Now()) && try_receive());
      });
    }
    last_call_was_fast_ = absl::Now() < poll_deadline;
    if (length > 0) return {buffer(), static_cast<size_t>(length)};
    shutdown(socket_.get(), SHUT_RDWR);  // A forked child may keep the socket open.
    return {};
  }

  bool has_ended() const { return socket_.IsReadable(); }

 private:
  const Channel& channel_;
  const FileDescriptor socket_;
  const std::unique_ptr<char[]> buffer_ =
      std::make_unique_for_overwrite<char[]>(kMaxCallPacketBytes);
  bool last_call_was_fast_ = false;
};

SocketPool::SocketPool(const Channel& channel)
    : channel_(channel), max_packet_bytes_(kMaxCallPacketBytes) {}

SocketPool::~SocketPool() = default;

std::optional<absl::Status> SocketPool::SendRequest(const Message& request, Message& response,
                                                    int64_t output_bytes, absl::Time deadline) {
  const size_t request_bytes = 1 + request.ByteSizeLong();
  const auto packet_bytes = std::max<int64_t>(request_bytes, output_bytes + kResponseOverheadBytes);
  if (packet_bytes > max_packet_bytes_ || absl::Now() >= deadline || getpid() != process_id_) {
    return std::nullopt;
  }
  std::unique_ptr<CallSocket> socket = AcquireSocket(deadline);
  if (!socket) return std::nullopt;
  const bool is_only_caller = ++caller_count_ == 1;
  const absl::Cleanup release_socket = [&] {
    --caller_count_;
    ReleaseSocket(std::move(socket));
  };
  if (packet_bytes > max_packet_bytes_) return std::nullopt;  // The ticket has lowered the limit.
  char* const buffer = socket->buffer();
  buffer[0] = static_cast<char>(GetSocketMethod(request));
  if (!request.SerializeToArray(buffer + 1, static_cast<int>(request_bytes - 1))) return {};
  std::string_view packet;
  if (socket->Send({buffer, request_bytes})) packet = socket->Receive(deadline, is_only_caller);
  if (!packet.empty()) return ParseResponsePacket(packet, response);
  socket.reset();
  if (absl::Now() >= deadline) return absl::DeadlineExceededError("Deadline Exceeded");
  return std::nullopt;
}

std::unique_ptr<CallSocket> SocketPool::AcquireSocket(absl::Time deadline) {
  {
    const std::lock_guard lock(mutex_);
    while (!idle_sockets_.empty()) {
      std::unique_ptr<CallSocket> socket = std::move(idle_sockets_.back());
      idle_sockets_.pop_back();
      if (!socket->has_ended()) return socket;
      --socket_count_;
    }
    if (socket_count_ >= kMaxSockets || !backoff_.has_expired()) return nullptr;
    ++socket_count_;
  }
  std::unique_ptr<CallSocket> socket = OpenSocket(deadline);
  if (!socket) --socket_count_;
  return socket;
}

std::unique_ptr<CallSocket> SocketPool::OpenSocket(absl::Time deadline) {
  v1::CreateSocketTicketResponse ticket;
  const absl::Status status =
      CallOnce(channel_, {deadline}, v1::CreateSocketTicketRequest(), ticket);
  if (IsServerUnavailable(status)) return nullptr;
  // The prefix prevents a server from directing the client to another program's socket.
  if (status.ok() && ticket.socket().starts_with(wire::kRegionSocketPrefix)) {
    if (absl::StatusOr<FileDescriptor> file = ConnectUnixSocket(ticket.socket()); file.ok()) {
      auto socket = std::make_unique<CallSocket>(channel_, *std::move(file));
      const absl::Time handshake_deadline = std::min(deadline, absl::Now() + kHandshakeTimeout);
      if (socket->Send(ticket.ticket()) &&
          socket->Receive(handshake_deadline, /*is_only_caller=*/false).starts_with('\0')) {
        max_packet_bytes_ = std::min(ticket.max_packet_bytes(), kMaxCallPacketBytes);
        return socket;
      }
    }
  }
  if (absl::Now() < deadline) backoff_.Start();
  return nullptr;
}

void SocketPool::ReleaseSocket(std::unique_ptr<CallSocket> socket) {
  const std::lock_guard lock(mutex_);
  if (socket) return idle_sockets_.push_back(std::move(socket));
  --socket_count_;
}

}  // namespace narrowcast::client

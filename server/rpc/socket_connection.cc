#include "server/rpc/socket_connection.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "absl/strings/str_format.h"
#include "google/protobuf/io/zero_copy_stream_impl_lite.h"
#include "narrowcast/status_macros.h"
#include "narrowcast/wire/status.h"
#include "server/rpc/request_size_check.h"

namespace narrowcast::server {
namespace {

// The part of a response packet that is reserved for fields other than payloads.
constexpr int64_t kResponseFieldBytes = 1024;

absl::Status ParsePacketMessage(std::string_view bytes, google::protobuf::Message& request) {
  if (bytes.size() > kMaxFieldBytes) {
    google::protobuf::io::ArrayInputStream input(bytes.data(), static_cast<int>(bytes.size()));
    NC_RETURN_IF_ERROR(CheckFieldBytes(input, *request.GetDescriptor()));
  }
  return request.ParseFromString(bytes) ? absl::OkStatus() : MakeMalformedRequestError();
}

}  // namespace

std::string MakeErrorPacket(const absl::Status& status) {
  v1::SocketError error;
  error.set_message(status.message());
  for (auto& [key, value] : wire::MakeTrailers(status)) {
    error.mutable_trailers()->emplace(key, std::move(value));
  }
  return static_cast<char>(status.code()) + error.SerializeAsString();
}

SocketConnection::SocketConnection(const ServiceContext& context, Caller caller,
                                   std::span<const Method> methods, FileDescriptor socket)
    : CallRunner(context, std::move(caller),
                 {.dispatch = Dispatch::kCallerIfReady,
                  .max_response_bytes =
                      GetMaxPacketBytes(context.handler_context.options) - kResponseFieldBytes}),
      methods_(methods),
      socket_(std::move(socket)),
      stall_timer_(context.watchdog, [this, &context](bool is_idle) {
        if (!is_idle) context.metrics.CountStall();
        shutdown(socket_.get(), SHUT_RDWR);
      }) {}

absl::Status SocketConnection::Admit() {
  NC_RETURN_IF_ERROR(Authenticate());
  return OpenStream();
}

void SocketConnection::Serve(const std::atomic<bool>& is_draining) {
  const int64_t capacity = GetMaxPacketBytes(server_options());
  const auto buffer = std::make_unique_for_overwrite<char[]>(capacity);
  const int send_buffer_bytes = static_cast<int>(capacity);  // The kernel doubles it.
  setsockopt(socket_.get(), SOL_SOCKET, SO_SNDBUF, &send_buffer_bytes, sizeof(send_buffer_bytes));
  response_.assign(1, static_cast<char>(absl::StatusCode::kOk));
  bool is_open = fcntl(socket_.get(), F_SETFL, 0) == 0 && SendResponse();
  while (is_open && !is_draining) {
    stall_timer_.Start(/*is_idle=*/true);
    const int64_t packet_bytes =
        TEMP_FAILURE_RETRY(recv(socket_.get(), buffer.get(), capacity, MSG_TRUNC));
    stall_timer_.Stop();
    if (packet_bytes <= 0) break;
    RunCall({buffer.get(), static_cast<size_t>(std::min(packet_bytes, capacity))}, packet_bytes);
    if (!SendResponse()) {
      SetStatusCode(absl::StatusCode::kCancelled);
      is_open = false;
    }
    EndCall();
    if (response_.front() == static_cast<char>(absl::StatusCode::kUnauthenticated)) break;
  }
  Close();
}

void SocketConnection::Close() {
  Cancel();
  shutdown(socket_.get(), SHUT_RDWR);
}

void SocketConnection::RunCall(std::string_view packet, int64_t packet_bytes) {
  const size_t method_number = static_cast<uint8_t>(packet.front());
  if (method_number == 0 || method_number > methods_.size()) {
    response_ = MakeErrorPacket(absl::UnimplementedError(
        absl::StrFormat("the first byte of a request must be a SocketMethod from 1 to %d, got %d",
                        methods_.size(), method_number)));
    return;
  }
  BeginCall(methods_[method_number - 1]);
  const auto parse = [&](google::protobuf::Message& request) {
    if (packet_bytes == std::ssize(packet)) return ParsePacketMessage(packet.substr(1), request);
    return absl::ResourceExhaustedError(
        absl::StrFormat("the packet has %d bytes, over the limit of %d; use a region or gRPC",
                        packet_bytes, packet.size()));
  };
  ProcessInput({.bytes = packet_bytes - 1, .parse = parse});
  std::unique_lock lock(mutex_);
  response_ready_.wait(lock, [this] { return std::exchange(has_response_, false); });
}

bool SocketConnection::SendResponse() {
  stall_timer_.Start();
  const bool is_sent =
      TEMP_FAILURE_RETRY(send(socket_.get(), response_.data(), response_.size(), MSG_NOSIGNAL)) > 0;
  stall_timer_.Stop();
  return is_sent;
}

absl::StatusOr<int64_t> SocketConnection::SerializeResponse(
    const google::protobuf::MessageLite& response) {
  response_.assign(1, static_cast<char>(absl::StatusCode::kOk));
  if (!response.AppendToString(&response_)) {
    return absl::InternalError("cannot serialize the response");
  }
  return std::ssize(response_) - 1;
}

void SocketConnection::OnResponse() {
  // The lock is held while notifying, because the waiting thread may then destroy this object.
  const std::lock_guard lock(mutex_);
  has_response_ = true;
  response_ready_.notify_one();
}

void SocketConnection::OnError(const absl::Status& status) {
  response_ = MakeErrorPacket(status);
  OnResponse();
}

}  // namespace narrowcast::server

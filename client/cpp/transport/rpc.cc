#include "client/cpp/transport/rpc.h"

#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/proto_utils.h>

#include <algorithm>

#include "absl/random/random.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "narrowcast/wire/status.h"

namespace narrowcast::client {
namespace {

constexpr size_t kMaxRoutingKeyBytes = 1024;

// Returns whether gRPC generated `status` because a proxy reset the stream of a lost replica.
bool IsStreamReset(const grpc::Status& status) {
  const grpc::StatusCode code = status.error_code();
  const std::string message = status.error_message();
  return (code == grpc::StatusCode::INTERNAL || code == grpc::StatusCode::UNKNOWN) &&
         (message.contains("RST_STREAM") || message.contains("Stream removed") ||
          message.contains("No status received"));
}

}  // namespace

std::string MakeRoutingKey(std::string_view text) {
  if (text.size() <= kMaxRoutingKeyBytes && std::ranges::all_of(text, absl::ascii_isprint)) {
    return std::string(text);
  }
  return absl::BytesToHexString(
      text.substr(text.size() - std::min(text.size(), kMaxRoutingKeyBytes / 2)));
}

std::string MakeRandomKey() {
  absl::BitGen generator;
  return absl::StrCat(absl::Hex(generator(), absl::kZeroPad16),
                      absl::Hex(generator(), absl::kZeroPad16));
}

std::string GetMethodPath(const Message& request) {
  return absl::StrCat("/narrowcast.v1.NarrowcastService/",
                      absl::StripSuffix(request.GetDescriptor()->name(), "Request"));
}

void ConfigureRpc(const Channel& channel, const CallContext& context, grpc::ClientContext& rpc) {
  channel.Authorize(rpc);
  rpc.set_deadline(absl::ToChronoTime(context.deadline));
  if (!context.routing_key.empty()) {
    rpc.AddMetadata(wire::kBankHeader, std::string(context.routing_key));
  }
}

absl::Status ToStatus(const grpc::Status& result, const grpc::ClientContext& rpc) {
  if (result.ok()) return absl::OkStatus();
  if (IsStreamReset(result)) return absl::UnavailableError(result.error_message());
  absl::Status status(static_cast<absl::StatusCode>(result.error_code()), result.error_message());
  for (const auto& [key, value] : rpc.GetServerTrailingMetadata()) {
    wire::ApplyTrailer({key.data(), key.size()}, {value.data(), value.size()}, status);
  }
  return status;
}

absl::Status CallOnce(const Channel& channel, const CallContext& context, const Message& request,
                      Message& response) {
  grpc::CompletionQueue queue;
  grpc::ClientContext rpc;
  ConfigureRpc(channel, context, rpc);
  const auto reader = grpc::TemplatedGenericStub<Message, Message>(channel.get())
                          .PrepareUnaryCall(&rpc, GetMethodPath(request), request, &queue);
  grpc::Status result;
  reader->StartCall();
  reader->Finish(&response, &result, &rpc);
  channel.WaitForEvent(queue, context.deadline);
  return ToStatus(result, rpc);
}

}  // namespace narrowcast::client

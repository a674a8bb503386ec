#include "client/cpp/transport/upload.h"

#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/proto_utils.h>

#include <memory>

#include "narrowcast/status_macros.h"

namespace narrowcast::client {

absl::Status Upload::SendOnce(const Channel& channel, const CallContext& context, Message& response,
                              const std::stop_token& stop) const {
  ExternalCordTracker cords(channel, context.deadline);
  grpc::CompletionQueue queue;
  grpc::ClientContext rpc;
  ConfigureRpc(channel, context, rpc);
  const auto wait_for_event = [&] { return channel.WaitForEvent(queue, context.deadline).ok; };
  const auto stream = grpc::TemplatedGenericStub<Message, Message>(channel.get())
                          .PrepareCall(&rpc, GetMethodPath(request_type), &queue);
  stream->StartCall(&rpc);
  bool is_open = wait_for_event();
  for (int64_t index = 0; is_open && index < request_count; ++index) {
    if (stop.stop_requested()) rpc.TryCancel();
    const std::unique_ptr<Message> request(request_type.New());
    build_request(index, cords, *request);
    stream->Write(*request, &rpc);
    is_open = wait_for_event();
  }
  stream->WritesDone(&rpc);
  wait_for_event();
  stream->Read(&response, &rpc);
  wait_for_event();
  grpc::Status result;
  stream->Finish(&result, &rpc);
  wait_for_event();
  return ToStatus(result, rpc);
}

absl::Status Upload::Send(const Channel& channel, const CallContext& context,
                          Message& response) const {
  RetryPolicy retry_policy(context, channel, /*uses_shared_memory=*/false);
  while (true) {
    const absl::Status status = SendOnce(channel, context, response);
    if (status.ok()) return absl::OkStatus();
    NC_RETURN_IF_ERROR(retry_policy.PrepareRetry(status));
  }
}

}  // namespace narrowcast::client

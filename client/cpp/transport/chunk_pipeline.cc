#include "client/cpp/transport/chunk_pipeline.h"

#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/proto_utils.h>

#include <algorithm>
#include <list>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::client {
namespace {

// Returns whether the server has finished the request. gRPC itself can generate any other code.
bool IsServerStatus(const absl::Status& status) {
  return status.ok() || absl::IsInvalidArgument(status) || absl::IsNotFound(status) ||
         absl::IsFailedPrecondition(status) || IsBusy(status);
}

// Of two element errors, the one with the lower key is reported.
std::pair<int64_t, int64_t> GetErrorSortKey(const absl::Status& status) {
  if (status.ok()) return {INT64_MAX, INT64_MAX};
  return {GetErrorPriority(status).value_or(1), *FaultIndex(status)};
}

struct InFlightChunk {
  explicit InFlightChunk(const RetryPolicy& retry_policy, auto&... buffer_arguments)
      : retry_policy(retry_policy), buffers(buffer_arguments...) {}

  RetryPolicy retry_policy;
  ChunkBuffers buffers;
  std::unique_ptr<Message> request;
  std::unique_ptr<Message> response;
  // The remaining members describe the latest attempt.
  std::unique_ptr<grpc::ClientContext> rpc;
  std::unique_ptr<grpc::ClientAsyncResponseReader<Message>> reader;
  grpc::Status result;
};

struct SingleRequestOperation : Operation {
  SingleRequestOperation(const Message& request, Message& response)
      : Operation(request, response), result(response) {}

  void BuildRequest(const Tile&, ChunkBuffers&, Message& request) override {
    request.CopyFrom(request_type);
  }
  absl::Status HandleResponse(const ChunkBuffers&, const Message& response) override {
    result.CopyFrom(response);
    return absl::OkStatus();
  }

  Message& result;
};

}  // namespace

absl::Status ChunkPipeline::RunOperation(Operation& operation, Transfer& transfer) {
  operation.Start(transfer.chunk_bytes);
  if (auto status = RunSmallCall(operation, transfer)) return *std::move(status);
  do {
    NC_RETURN_IF_ERROR(RunPass(operation, transfer));
  } while (operation.StartNextPass());
  return absl::OkStatus();
}

absl::Status ChunkPipeline::CallMethod(const CallContext& context, const Message& request,
                                       Message& response) {
  SingleRequestOperation operation(request, response);
  operation.context = context;
  Transfer transfer{};
  return RunPass(operation, transfer);
}

std::optional<absl::Status> ChunkPipeline::RunSmallCall(Operation& operation, Transfer& transfer) {
  if (!options_.open_streams || transfer.is_shared() || operation.tiling.size() != 1) return {};
  const bool can_use_socket = options_.shared_memory && sockets_.is_active();
  if (!can_use_socket && !operation.can_use_stream) return {};
  const CallContext& context = operation.context;
  ExternalCordTracker cords(channel_, context.deadline);
  TransferStats call_stats;  // It is discarded if a unary RPC repeats the call.
  ChunkBuffers buffers(transfer, cords, call_stats);
  const std::unique_ptr<Message> request(operation.request_type.New());
  const std::unique_ptr<Message> response(operation.response_type.New());
  operation.BuildRequest(operation.tiling[0], buffers, *request);
  std::optional<absl::Status> status;
  if (can_use_socket) {
    status = sockets_.SendRequest(*request, *response, buffers.GetOutputBytes(), context.deadline);
    if (status && status->ok()) ++stats_.socket_calls;
  }
  if (!status && operation.can_use_stream) {
    status = streams_.SendRequest(context.routing_key, *request, *response, context.deadline);
  }
  if (!status || !status->ok()) return status;
  stats_.message_bytes += call_stats.message_bytes;
  if (operation.can_use_stream) ++stats_.streamed_calls;
  return operation.HandleResponse(buffers, *response);
}

absl::Status ChunkPipeline::RunPass(Operation& operation, Transfer& transfer) {
  const CallContext& context = operation.context;
  const std::string method_path = GetMethodPath(operation.request_type);
  grpc::TemplatedGenericStub<Message, Message> stub(channel_.get());
  ExternalCordTracker cords(channel_, context.deadline);
  grpc::CompletionQueue queue;
  std::list<InFlightChunk> in_flight;
  const absl::Cleanup cancel_and_drain = [&] {
    for (const InFlightChunk& chunk : in_flight) {
      if (chunk.rpc) chunk.rpc->TryCancel();
    }
    queue.Shutdown();
    while (channel_.WaitForEvent(queue, context.deadline).tag) continue;
  };
  const auto send_chunk = [&](InFlightChunk& chunk) {
    chunk.reader.reset();  // The reader is allocated in the arena of the previous RPC.
    chunk.rpc = std::make_unique<grpc::ClientContext>();
    ConfigureRpc(channel_, context, *chunk.rpc);
    chunk.buffers.set_pending(true);
    chunk.reader = stub.PrepareUnaryCall(chunk.rpc.get(), method_path, *chunk.request, &queue);
    chunk.reader->StartCall();
    chunk.reader->Finish(chunk.response.get(), &chunk.result, &chunk);
  };

  const int64_t max_in_flight =
      transfer.staging.region ? std::ssize(transfer.free_slots) : options_.pieces_in_flight;
  absl::Status element_error;
  for (int64_t index = 0;;) {
    for (; std::ssize(in_flight) < max_in_flight && index < operation.tiling.size(); ++index) {
      const Tile tile = operation.tiling[index];
      // After an element error, a chunk is sent only if an error in it could take precedence.
      const std::pair min_key(operation.min_error_priority, tile.origin().first_index);
      if (min_key >= GetErrorSortKey(element_error)) break;
      InFlightChunk& chunk = in_flight.emplace_back(
          RetryPolicy(context, channel_, transfer.is_shared()), transfer, cords, stats_);
      chunk.request.reset(operation.request_type.New());
      chunk.response.reset(operation.response_type.New());
      operation.BuildRequest(tile, chunk.buffers, *chunk.request);
      send_chunk(chunk);
    }
    if (in_flight.empty()) return element_error;

    void* const tag = channel_.WaitForEvent(queue, context.deadline).tag;
    InFlightChunk& chunk = *static_cast<InFlightChunk*>(tag);
    const absl::Status status = ToStatus(chunk.result, *chunk.rpc);
    chunk.buffers.set_pending(!IsServerStatus(status));
    if (status.ok()) {
      NC_RETURN_IF_ERROR(operation.HandleResponse(chunk.buffers, *chunk.response));
    } else if (FaultIndex(status)) {
      if (GetErrorSortKey(status) < GetErrorSortKey(element_error)) element_error = status;
    } else {
      NC_RETURN_IF_ERROR(chunk.retry_policy.PrepareRetry(status));
      send_chunk(chunk);
      continue;
    }
    in_flight.remove_if([&](const InFlightChunk& other) { return &other == tag; });
  }
}

}  // namespace narrowcast::client

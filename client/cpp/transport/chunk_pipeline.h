// Sends the requests of a call, several at a time, with retries and under one deadline.
#pragma once

#include <optional>

#include "client/cpp/transport/operation.h"
#include "client/cpp/transport/socket_pool.h"
#include "client/cpp/transport/stream_pool.h"
#include "narrowcast/client.h"

namespace narrowcast::client {

// Thread-safe. `channel` and `options` must outlive it.
class ChunkPipeline {
 public:
  ChunkPipeline(const Channel& channel, const ClientOptions& options)
      : channel_(channel), options_(options), streams_(channel), sockets_(channel) {}

  // If several chunks have an invalid element, returns the error of the unchunked call.
  absl::Status RunOperation(Operation& operation, Transfer& transfer);

  // Sends one unary request that has no payloads.
  absl::Status CallMethod(const CallContext& context, const Message& request, Message& response);

  StreamPool& streams() { return streams_; }
  const TransferStats& transfer_stats() const { return stats_; }

 private:
  // Returns std::nullopt if the caller must send a unary RPC, as no socket or stream completed it.
  std::optional<absl::Status> RunSmallCall(Operation& operation, Transfer& transfer);
  absl::Status RunPass(Operation& operation, Transfer& transfer);

  const Channel& channel_;
  const ClientOptions& options_;
  TransferStats stats_;
  StreamPool streams_;
  SocketPool sockets_;
};

}  // namespace narrowcast::client

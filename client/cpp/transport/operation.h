// The interface between an SDK call and the transport that executes it.
#pragma once

#include "client/cpp/transport/retry_policy.h"
#include "client/cpp/transport/transfer.h"

namespace narrowcast::client {

using google::protobuf::Message;

// One or more passes over a tiling, each with one unary RPC per tile. Every method runs on the
// caller's thread, and responses arrive in any order.
class Operation {
 public:
  Operation(const Message& request_type, const Message& response_type)
      : request_type(request_type), response_type(response_type) {}
  virtual ~Operation() = default;

  // Sets `tiling` for chunks of `chunk_bytes` and starts the first pass. It is called again if the
  // transfer falls back to inline payloads.
  virtual void Start(int64_t /*chunk_bytes*/) {}
  // Returns false if the completed pass was the last.
  virtual bool StartNextPass() { return false; }

  // Returns an error if the payloads cannot be sent inline. `shared_error` is the error of the
  // preceding attempt in shared memory, if there was one.
  virtual absl::Status CheckInlinePayloads(const absl::Status& /*shared_error*/) {
    return absl::OkStatus();
  }

  virtual void BuildRequest(const Tile& tile, ChunkBuffers& buffers, Message& request) = 0;
  virtual absl::Status HandleResponse(const ChunkBuffers& buffers, const Message& response) = 0;

  CallContext context;
  const Message& request_type;  // Its name selects the RPC method.
  const Message& response_type;
  Tiling tiling;
  // The payload bytes of the smallest chunk if it may not fit in a staging slot; otherwise 0.
  int64_t oversized_chunk_bytes = 0;
  int64_t min_error_priority = 1;  // The lowest GetErrorPriority that a chunk can report.
  bool can_use_stream = false;     // Whether it is a single PlanarLinear or Mlp request on banks.
};

// By default, the response has one payload, in the tensor `output`.
template <typename Request, typename Response>
class TypedOperation : public Operation {
 protected:
  TypedOperation() : Operation(Request::default_instance(), Response::default_instance()) {}

  virtual void BuildRequest(const Tile& tile, ChunkBuffers& buffers, Request& request) = 0;
  virtual absl::Status HandleResponse(const ChunkBuffers& buffers, const Response& response) {
    return buffers.CopyOutputs({response.output().data()});
  }

  void BuildRequest(const Tile& tile, ChunkBuffers& buffers, Message& request) final {
    BuildRequest(tile, buffers, static_cast<Request&>(request));
  }
  absl::Status HandleResponse(const ChunkBuffers& buffers, const Message& response) final {
    return HandleResponse(buffers, static_cast<const Response&>(response));
  }
};

}  // namespace narrowcast::client

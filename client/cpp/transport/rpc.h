// The headers and the status of a single gRPC call.
#pragma once

#include <string>
#include <string_view>

#include "client/cpp/transport/retry_policy.h"
#include "google/protobuf/message.h"

namespace grpc {
class Status;
}

namespace narrowcast::client {

using google::protobuf::Message;

// Returns `text` if it is a valid value of the narrowcast-bank header, and otherwise encodes it.
std::string MakeRoutingKey(std::string_view text);

// Returns 32 random hex digits.
std::string MakeRandomKey();

// Returns the path of the method whose request has the type of `request`.
std::string GetMethodPath(const Message& request);

void ConfigureRpc(const Channel& channel, const CallContext& context, grpc::ClientContext& rpc);

// The result has the payloads that the trailers of `rpc` encode.
absl::Status ToStatus(const grpc::Status& result, const grpc::ClientContext& rpc);

// Makes a unary RPC without retries.
absl::Status CallOnce(const Channel& channel, const CallContext& context, const Message& request,
                      Message& response);

}  // namespace narrowcast::client

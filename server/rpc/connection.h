// Identifies the connection and the client of a call.
#pragma once

#include <memory>

#include "server/rpc/caller.h"

namespace grpc {
class CallbackServerContext;
}

namespace narrowcast::server {

// Returns a handle that is equal for the calls of one connection. No other connection has an equal
// handle while this one exists, whereas peer addresses are reused, and unix sockets have none.
std::shared_ptr<const void> GetConnectionHandle(grpc::CallbackServerContext& call);

// A client is the value of the header narrowcast-client if the call has it, else the connection.
Caller GetCaller(grpc::CallbackServerContext& call, bool needs_token);

}  // namespace narrowcast::server

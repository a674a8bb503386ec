#include "server/rpc/connection.h"

#include <grpc/grpc_security.h>
#include <grpcpp/server_context.h>

#include <string_view>

#include "absl/hash/hash.h"
#include "narrowcast/wire/status.h"

namespace narrowcast::server {

// gRPC creates one authentication context for each connection, even without TLS.
std::shared_ptr<const void> GetConnectionHandle(grpc::CallbackServerContext& call) {
  return {grpc_call_auth_context(call.c_call()), grpc_auth_context_release};
}

Caller GetCaller(grpc::CallbackServerContext& call, bool needs_token) {
  const auto& headers = call.client_metadata();
  Caller caller;
  if (const auto header = headers.find(wire::kClientHeader); header != headers.end()) {
    caller.client = absl::HashOf(std::string_view(header->second.data(), header->second.size()));
    caller.is_behind_proxy = true;
  } else {
    caller.client = absl::HashOf(GetConnectionHandle(call).get());
  }
  if (const auto header = headers.find(wire::kAuthorizationHeader);
      needs_token && header != headers.end()) {
    caller.authorization.assign(header->second.data(), header->second.size());
  }
  return caller;
}

}  // namespace narrowcast::server

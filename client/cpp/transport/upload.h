// Client-streaming calls: LoadBank and LoadHessian.
#pragma once

#include <cstdint>
#include <functional>
#include <stop_token>

#include "client/cpp/transport/payload_copy.h"
#include "client/cpp/transport/rpc.h"

namespace narrowcast::client {

// The requests of one call.
struct Upload {
  // Makes one attempt. It is cancelled before its next request once `stop` is requested.
  absl::Status SendOnce(const Channel& channel, const CallContext& context, Message& response,
                        const std::stop_token& stop = {}) const;
  // A retry restarts from the first request.
  absl::Status Send(const Channel& channel, const CallContext& context, Message& response) const;

  const Message& request_type;  // Its name selects the RPC method.
  int64_t request_count;
  std::function<void(int64_t index, ExternalCordTracker& cords, Message& request)> build_request;
};

}  // namespace narrowcast::client

// Decides whether and when a failed request is sent again.
#pragma once

#include <functional>
#include <string_view>

#include "client/cpp/transport/channel.h"

namespace narrowcast::client {

// The state that all requests of one SDK call share.
struct CallContext {
  absl::Time deadline;
  std::string_view routing_key;  // The narrowcast-bank header, if any; see MakeRoutingKey.
  // If set, uploads what a NOT_FOUND may refer to. Its argument is this context without `reload`.
  std::function<absl::Status(const CallContext&)> reload;
};

// CANCELLED counts, because a server that is shutting down cancels the calls that it has not
// started.
bool IsServerUnavailable(const absl::Status& status);

// Returns whether a call that failed in shared memory is repeated with inline payloads.
bool RequiresFallback(const absl::Status& error, bool in_place);

// The retry state of one request. `context` and `channel` must outlive it.
class RetryPolicy {
 public:
  enum class Action { kFail, kBackoff, kReload, kBackoffAndReload };

  RetryPolicy(const CallContext& context, const Channel& channel, bool uses_shared_memory)
      : context_(context), channel_(channel), uses_shared_memory_(uses_shared_memory) {}

  Action SelectAction(const absl::Status& error, absl::Time now);
  absl::Duration AdvanceBackoff();  // Returns the current backoff, without jitter.

  // Performs the selected action. Returns OK if the request is to be sent again.
  absl::Status PrepareRetry(const absl::Status& error);

 private:
  const CallContext& context_;
  const Channel& channel_;
  const bool uses_shared_memory_;
  absl::Time unavailable_since_ = absl::InfiniteFuture();
  absl::Duration backoff_ = absl::Milliseconds(2);
  int reload_count_ = 0;
};

}  // namespace narrowcast::client

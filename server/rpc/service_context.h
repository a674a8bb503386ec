// The objects and limits that the transports of one server share.
#pragma once

#include <algorithm>
#include <cstdint>

#include "server/handlers/handler.h"
#include "server/memory/memory_budget.h"
#include "server/metrics/metrics.h"
#include "server/rpc/authenticator.h"
#include "server/rpc/peer_authorizer.h"
#include "server/rpc/watchdog.h"
#include "server/scheduling/batcher.h"
#include "server/scheduling/work_queue.h"

namespace narrowcast::server {

// Returns the number of open streams that one client may have. All clients may have twice as many.
inline int64_t GetMaxClientStreams(const ServerOptions& options) {
  return std::max<int64_t>(GetMaxLongLivedBytes(options), 0) / options.max_message_bytes;
}

// Returns the capacity of ServiceContext::stream_budget.
inline int64_t GetStreamBufferBytes(const ServerOptions& options) {
  return 2 * GetMaxClientStreams(options) * options.max_message_bytes;
}

// Returns the capacity of ServiceContext::info_budget.
inline int64_t GetInfoBufferBytes(const ServerOptions& options) {
  return 8 * options.max_message_bytes;
}

// The objects that authenticate, admit, schedule, run, time out and measure calls.
struct ServiceContext {
  const HandlerContext& handler_context;
  const Authenticator& authenticator;
  PeerAuthorizer& peer_authorizer;
  MemoryBudget& budget;
  // These two bound the requests that gRPC buffers without a reservation of work memory. An open
  // stream and an unread GetInfo call each count as `max_message_bytes`.
  MemoryBudget& stream_budget;
  MemoryBudget& info_budget;
  WorkQueue& queue;
  Batcher& batcher;
  Watchdog& watchdog;
  Metrics& metrics;
};

}  // namespace narrowcast::server

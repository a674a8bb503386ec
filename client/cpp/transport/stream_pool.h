// The long-lived streams for small linear and Mlp calls.
#pragma once

#include <list>
#include <mutex>
#include <optional>
#include <string_view>

#include "client/cpp/transport/channel.h"
#include "google/protobuf/message.h"

namespace narrowcast::client {

using google::protobuf::Message;

// Each stream is bound to one method and routing key, and handles one request at a time.
// Thread-safe.
class StreamPool {
 public:
  explicit StreamPool(const Channel& channel);  // `channel` must outlive the pool.
  ~StreamPool();

  // Leaves half of the server's limit of concurrent RPCs to unary calls. Call it before
  // SendRequest.
  void SetServerLimit(int64_t server_max_streams);

  // Returns OK or DEADLINE_EXCEEDED. Returns std::nullopt if no stream is available or the stream
  // closed; the caller then sends a unary RPC to get the response or the complete error.
  std::optional<absl::Status> SendRequest(std::string_view routing_key, const Message& request,
                                          Message& response, absl::Time deadline);

 private:
  class Stream;

  const Channel& channel_;
  int64_t max_streams_ = 0;
  std::mutex mutex_;
  std::list<Stream> idle_streams_;  // The most recently used is first.
  int active_count_ = 0;
  absl::Time next_open_time_ = absl::InfinitePast();
};

}  // namespace narrowcast::client

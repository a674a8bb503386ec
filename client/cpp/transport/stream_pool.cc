#include "client/cpp/transport/stream_pool.h"

#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/proto_utils.h>

#include <algorithm>
#include <string>
#include <thread>

#include "absl/random/random.h"
#include "absl/time/clock.h"
#include "client/cpp/transport/rpc.h"
#include "narrowcast/wire/status.h"

namespace narrowcast::client {
namespace {

// Each stream uses server memory and counts toward the connection's limit of concurrent RPCs. A
// model whose layers have different affinities needs two for each layer.
constexpr int64_t kMaxStreams = 128;
constexpr absl::Duration kReopenBackoff = absl::Seconds(1);
// A thread wakeup is a third of the latency of such a fast call, so a single caller polls instead.
constexpr absl::Duration kMaxPollTime = absl::Microseconds(400);

// A proxy selects a replica only when a stream opens, so old streams would bypass a restarted one.
// Each lifetime is random, so that the streams of a model are not all reopened at once.
absl::Time ComputeExpiryTime() {
  return absl::Now() + absl::Seconds(absl::Uniform(absl::InsecureBitGen(), 10.0, 20.0));
}

}  // namespace

class StreamPool::Stream {
 public:
  enum class Result { kOk, kClosed, kTimedOut };

  Stream(const Channel& channel, std::string_view routing_key, const Message& request)
      : channel_(channel), routing_key_(routing_key), request_type_(request.GetDescriptor()) {
    channel.Authorize(context_);
    context_.AddMetadata(wire::kBankHeader, routing_key_);
    stream_ = grpc::TemplatedGenericStub<Message, Message>(channel.get())
                  .PrepareCall(&context_, GetMethodPath(request) + "Stream", &queue_);
    stream_->StartCall(this);
    ++pending_event_count_;
  }

  ~Stream() {
    context_.TryCancel();
    queue_.Shutdown();
    while (channel_.WaitForEvent(queue_, absl::InfinitePast()).tag) continue;
  }

  bool Matches(std::string_view routing_key, const Message& request) const {
    return routing_key == routing_key_ && request.GetDescriptor() == request_type_;
  }

  Result SendRequest(const Message& request, Message& response, absl::Time deadline,
                     bool is_only_caller) {
    Result result = WaitForEvents(deadline);
    if (result == Result::kOk) {
      const absl::Time send_time = absl::Now();
      stream_->Read(&response, this);
      stream_->Write(request, this);
      pending_event_count_ += 2;
      const bool should_poll = is_only_caller && last_call_was_fast_;
      result =
          WaitForEvents(deadline, should_poll ? send_time + kMaxPollTime : absl::InfinitePast());
      last_call_was_fast_ = absl::Now() < send_time + kMaxPollTime;
    }
    if (result == Result::kClosed) {
      stream_->Finish(&status_, this);
      ++pending_event_count_;
      if (WaitForEvents(deadline) == Result::kTimedOut) result = Result::kTimedOut;
    }
    if (result == Result::kTimedOut) context_.TryCancel();
    for (; pending_event_count_ > 0; --pending_event_count_)
      channel_.WaitForEvent(queue_, deadline);
    return result;
  }

  bool is_expired() const { return absl::Now() >= expiry_time_; }

  // Ends an idle stream without an error status.
  void Finish(absl::Time deadline) {
    stream_->WritesDone(this);
    stream_->Finish(&status_, this);
    pending_event_count_ += 2;
    WaitForEvents(deadline);
  }

  // Returns whether the server closed the stream for lack of memory or of stream support.
  bool was_rejected() const {
    return status_.error_code() == grpc::StatusCode::RESOURCE_EXHAUSTED ||
           status_.error_code() == grpc::StatusCode::UNIMPLEMENTED;
  }

 private:
  Result WaitForEvents(absl::Time deadline, absl::Time poll_deadline = absl::InfinitePast()) {
    Result result = Result::kOk;
    while (pending_event_count_ > 0) {
      void* tag = nullptr;
      bool ok = false;
      const auto try_wait = [&](absl::Time wait_deadline) {
        return queue_.AsyncNext(&tag, &ok, absl::ToChronoTime(wait_deadline)) ==
               grpc::CompletionQueue::GOT_EVENT;
      };
      const bool is_polling = absl::Now() < std::min(poll_deadline, deadline);
      if (is_polling ? try_wait(absl::UnixEpoch())
                     : channel_.WaitUntilDeadline(deadline, try_wait)) {
        --pending_event_count_;
        if (!ok) result = Result::kClosed;
      } else if (is_polling) {
        std::this_thread::yield();
      } else {
        return Result::kTimedOut;
      }
    }
    return result;
  }

  const Channel& channel_;
  const std::string routing_key_;
  const google::protobuf::Descriptor* const request_type_;
  const absl::Time expiry_time_ = ComputeExpiryTime();
  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<Message, Message>> stream_;
  grpc::Status status_;
  int pending_event_count_ = 0;
  bool last_call_was_fast_ = false;
};

StreamPool::StreamPool(const Channel& channel) : channel_(channel) {}

StreamPool::~StreamPool() = default;

void StreamPool::SetServerLimit(int64_t server_max_streams) {
  max_streams_ = std::min(kMaxStreams, server_max_streams / 2);
}

std::optional<absl::Status> StreamPool::SendRequest(std::string_view routing_key,
                                                    const Message& request, Message& response,
                                                    absl::Time deadline) {
  if (absl::Now() >= deadline) return std::nullopt;
  std::list<Stream> acquired;  // A stream that remains here is closed after the unlock.
  std::unique_lock lock(mutex_);
  const auto match = std::ranges::find_if(
      idle_streams_, [&](const Stream& stream) { return stream.Matches(routing_key, request); });
  if (match != idle_streams_.end()) {
    acquired.splice(acquired.end(), idle_streams_, match);
    if (acquired.front().is_expired()) {
      lock.unlock();
      acquired.front().Finish(deadline);
      acquired.clear();
      return SendRequest(routing_key, request, response, deadline);
    }
  } else if (active_count_ + std::ssize(idle_streams_) < max_streams_ &&
             absl::Now() >= next_open_time_) {
    acquired.emplace_back(channel_, routing_key, request);
  } else {
    // Eviction is rate-limited, since opening a stream per call costs more than a unary RPC.
    if (!idle_streams_.empty() && absl::Now() >= next_open_time_) {
      acquired.splice(acquired.end(), idle_streams_, std::prev(idle_streams_.end()));
      next_open_time_ = absl::Now() + kReopenBackoff / kMaxStreams;
    }
    return std::nullopt;
  }
  const bool is_only_caller = ++active_count_ == 1;
  lock.unlock();
  const Stream::Result result =
      acquired.front().SendRequest(request, response, deadline, is_only_caller);
  lock.lock();
  --active_count_;
  if (result == Stream::Result::kOk) {
    idle_streams_.splice(idle_streams_.begin(), acquired);
    return absl::OkStatus();
  }
  if (result == Stream::Result::kTimedOut) return absl::DeadlineExceededError("Deadline Exceeded");
  if (acquired.front().was_rejected()) next_open_time_ = absl::Now() + kReopenBackoff;
  return std::nullopt;
}

}  // namespace narrowcast::client

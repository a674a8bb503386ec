#include "client/cpp/transport/liveness_probe.h"

#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/proto_utils.h>

#include <algorithm>

#include "absl/time/clock.h"
#include "google/protobuf/wrappers.pb.h"

namespace narrowcast::client {

absl::StatusOr<bool> QueryHealth(const std::shared_ptr<grpc::Channel>& channel, absl::Time deadline,
                                 std::string_view service) {
  // These are wire-compatible with HealthCheckRequest and HealthCheckResponse.
  using StringMessage = google::protobuf::StringValue;
  using Int32Message = google::protobuf::Int32Value;
  constexpr int kServing = 1;
  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  context.set_deadline(absl::ToChronoTime(deadline));
  StringMessage request;
  request.set_value(service);
  const auto call =
      grpc::TemplatedGenericStub<StringMessage, Int32Message>(channel).PrepareUnaryCall(
          &context, "/grpc.health.v1.Health/Check", request, &queue);
  Int32Message response;
  grpc::Status status;
  call->StartCall();
  call->Finish(&response, &status, &status);
  void* tag = nullptr;
  bool ok = false;
  queue.Next(&tag, &ok);  // The request is too small to fill a socket, so the deadline applies.
  if (status.ok()) return response.value() == kServing;
  return absl::Status(static_cast<absl::StatusCode>(status.error_code()), status.error_message());
}

bool LivenessProbe::DetectSuspendedServer(absl::Time wait_start, absl::Time deadline) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  const absl::Time now = absl::Now();
  if (!lock || now < std::max(wait_start, last_probe_time_) + interval_) return false;
  // A probe that `deadline` would cut short is inconclusive.
  if (now + interval_ > deadline) return false;
  // The connection attempt outlasts the RPC, so only a lack of response is DEADLINE_EXCEEDED. Any
  // other error is inconclusive: a draining server rejects connections but finishes its calls.
  const absl::Status status = QueryHealth(open_channel_(2 * interval_), now + interval_).status();
  last_probe_time_ = absl::Now();
  if (!absl::IsDeadlineExceeded(status)) return false;
  ++timeout_count_;
  return true;
}

}  // namespace narrowcast::client

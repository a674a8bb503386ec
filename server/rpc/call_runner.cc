#include "server/rpc/call_runner.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <string>
#include <utility>
#include <variant>

#include "absl/strings/str_format.h"
#include "narrowcast/cancellation_scope.h"
#include "narrowcast/element_error.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::server {
namespace {

// The work memory of an idle stream, which covers the transport's state for it.
constexpr int64_t kIdleStreamBytes = 16 << 10;

}  // namespace

CallRunner::CallRunner(const ServiceContext& context, Caller caller, const Options& options)
    : context_(context),
      caller_(std::move(caller)),
      options_(options),
      stream_reservation_(context.budget, MemoryBudget::Lifetime::kLongLived, caller_.client),
      buffer_reservation_(context.stream_budget, MemoryBudget::Lifetime::kLongLived,
                          caller_.client),
      call_reservation_(options.uses_info_budget ? context.info_budget : context.budget,
                        MemoryBudget::Lifetime::kCall, caller_.client) {}

absl::Status CallRunner::Authenticate() const {
  if (!context_.authenticator.needs_token()) return absl::OkStatus();
  return context_.authenticator.CheckToken(caller_.authorization);
}

absl::Status CallRunner::OpenStream() {
  NC_RETURN_IF_ERROR(ReserveStreamBuffer());
  is_stream_ = true;
  return stream_reservation_.Resize(GetIdleStreamBytes());
}

// A message on a stream reserves work memory only after it has been received, so each stream
// reserves the buffer for one message. A client gets one only if it holds fewer than are free.
absl::Status CallRunner::ReserveStreamBuffer() {
  const ServerOptions& options = server_options();
  const int64_t message_bytes = options.max_message_bytes;
  if (buffer_reservation_.Resize(message_bytes).ok()) {
    const int64_t free_bytes =
        GetStreamBufferBytes(options) -
        context_.stream_budget.used_bytes(MemoryBudget::Lifetime::kLongLived);
    if (buffer_reservation_.GetClientBytes() - message_bytes <= free_bytes) return absl::OkStatus();
    buffer_reservation_.Resize(0).IgnoreError();
  }
  const std::string message = absl::StrFormat(
      "the client is at its limit of %d open streams, out of %d for all clients; use a unary "
      "call, or raise --work-memory",
      buffer_reservation_.GetClientBytes() / message_bytes,
      GetStreamBufferBytes(options) / message_bytes);
  return GetMaxClientStreams(options) == 0 ? absl::ResourceExhaustedError(message)
                                           : MakeBusyError(message);
}

int64_t CallRunner::GetIdleStreamBytes() const {
  return std::min(kIdleStreamBytes, server_options().max_message_bytes);
}

absl::Status CallRunner::RequestAdmission(absl::AnyInvocable<void()> on_admitted) {
  const int64_t bytes = options_.uses_info_budget ? server_options().max_message_bytes
                                                  : GetAdmissionBytes(server_options());
  return call_reservation_.Request(bytes, [this, on_admitted = std::move(on_admitted)]() mutable {
    record_->queue_time += TakeElapsedTime();
    on_admitted();
  });
}

void CallRunner::BeginCall(const Method& method) {
  method_ = &method;
  record_.emplace();
  call_start_time_ = stage_start_time_ = Clock::now();
}

void CallRunner::EndCall() {
  if (!record_) return;
  record_->total_time = Clock::now() - call_start_time_;
  context_.metrics.CountCall(method_->series, *record_);
  record_.reset();
  handler_.reset();
  call_reservation_.Resize(0).IgnoreError();
}

void CallRunner::SetStatusCode(absl::StatusCode code) {
  if (record_) record_->code = code;
}

// Returns the time since the previous call of this method, and resets the stage timer.
CallRunner::Clock::duration CallRunner::TakeElapsedTime() {
  const Clock::time_point previous_start_time = std::exchange(stage_start_time_, Clock::now());
  return stage_start_time_ - previous_start_time;
}

void CallRunner::Cancel() {
  is_cancelled_ = true;
  if (call_reservation_.CancelWait()) Fail(absl::CancelledError());
}

void CallRunner::ProcessInput(const Input& input) {
  if (const absl::Status status = ValidateAndReserve(input); !status.ok()) return Fail(status);
  TakeElapsedTime();
  std::visit([this](auto& task) { StartTask(task, options_.dispatch); }, work_item_.task);
}

absl::Status CallRunner::ValidateAndReserve(const Input& input) {
  // Each message of a stream is authenticated, so that revoking a token ends the stream.
  if (is_stream_) NC_RETURN_IF_ERROR(Authenticate());
  record_->received_bytes += input.bytes;
  should_respond_ = !input.is_partial;
  const bool is_first_input = !handler_;
  if (is_first_input) handler_ = method_->make_handler(context_.handler_context);
  if (input.parse) NC_RETURN_IF_ERROR((*input.parse)(handler_->request()));
  NC_ASSIGN_OR_RETURN(work_item_,
                      input.parse ? handler_->ValidateRequest(caller_) : handler_->FinishStream());
  if (work_item_.response_bytes > options_.max_response_bytes) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the output needs %d bytes, over this connection's limit of %d; use a region or gRPC",
        work_item_.response_bytes, options_.max_response_bytes));
  }
  // An upload that has started may continue even if the queue is full.
  if (is_first_input) NC_RETURN_IF_ERROR(CheckQueueLength());
  // An upload keeps memory reserved for its next message, whose size is unknown.
  const int64_t message_bytes = input.is_partial ? server_options().max_message_bytes : input.bytes;
  return ReserveWorkMemory(message_bytes + work_item_.reserved_bytes);
}

// A small call reserves almost no memory, so the budget does not bound the queue lengths.
absl::Status CallRunner::CheckQueueLength() const {
  const bool is_batched = std::holds_alternative<BatchedTask>(work_item_.task);
  const auto* task = std::get_if<WorkerTask>(&work_item_.task);
  if (!is_batched && task == nullptr) return absl::OkStatus();
  const int64_t queue_length = is_batched ? context_.batcher.size()
                               : task->is_tiny
                                   ? context_.queue.CountWaitingTasks(WorkQueue::kTinyTasks)
                                   : context_.queue.size();
  const int64_t limit = std::max<int64_t>(server_options().max_waiting_calls, 1);
  const auto has_waiting_call = [&] {
    return is_batched ? context_.batcher.HasWaitingCall(caller_.client)
                      : context_.queue.HasWaitingTask(caller_.client, task->is_tiny);
  };
  if (!IsQueueFull(queue_length, limit, has_waiting_call)) return absl::OkStatus();
  return MakeBusyError(absl::StrFormat(
      "the server is at its limit of %d calls waiting for a worker; retry later", limit));
}

absl::Status CallRunner::ReserveWorkMemory(int64_t bytes) {
  // The call's own regions cannot expire while it retries, so such a shortage is permanent.
  int64_t region_bytes = 0;
  for (const auto& [id, region] : work_item_.regions) region_bytes += region->size();
  NC_RETURN_IF_ERROR(context_.budget.CheckFits(bytes + region_bytes));
  // A stream's reservation covers a small call, which therefore runs even if the budget is full.
  const int64_t stream_bytes = is_stream_ ? GetIdleStreamBytes() : 0;
  return call_reservation_.Resize(std::max<int64_t>(bytes - stream_bytes, 0));
}

absl::Status CallRunner::CheckCallIsActive() const {
  if (IsPastDeadline()) {
    return absl::DeadlineExceededError("the deadline passed before the call could run");
  }
  if (is_cancelled_) return absl::CancelledError();
  for (const auto& [id, region] : work_item_.regions) {
    if (!region->is_open()) return MakeUnknownRegionError(id);
  }
  return absl::OkStatus();
}

void CallRunner::StartTask(NoTask& /*task*/, Dispatch /*dispatch*/) {
  CompleteWorkItem(absl::OkStatus());
}

void CallRunner::StartTask(InlineTask& task, Dispatch /*dispatch*/) { RunTask(task.run); }

void CallRunner::StartTask(WorkerTask& task, Dispatch dispatch) {
  context_.queue.Push(caller_.client, [this, &task] { RunTask(task.run); }, task.is_tiny, dispatch);
}

void CallRunner::StartTask(BatchedTask& task, Dispatch dispatch) {
  const auto prepare = [this, &task]() -> absl::StatusOr<BatchedCall> {
    record_->queue_time += TakeElapsedTime();
    NC_RETURN_IF_ERROR(CheckCallIsActive());
    return task.prepare();
  };
  context_.batcher.Push(caller_.client,
                        {std::move(task.target), task.row_count, prepare,
                         [this](const absl::Status& status) { OnComputeDone(status); }},
                        dispatch);
}

void CallRunner::RunTask(TaskFunction& run) {
  record_->queue_time += TakeElapsedTime();
  absl::Status status = CheckCallIsActive();
  if (!status.ok()) return Fail(status);
  {
    const CancellationScope scope(work_item_.is_cancellable ? &is_cancelled_ : nullptr);
    status = CatchBadAlloc([&] { return run(); });
  }
  OnComputeDone(is_cancelled_ ? absl::CancelledError() : status);
}

void CallRunner::OnComputeDone(const absl::Status& status) {
  record_->compute_time += TakeElapsedTime();
  CompleteWorkItem(status);
}

void CallRunner::CompleteWorkItem(const absl::Status& status) {
  if (!status.ok()) return Fail(status);
  auto* task = std::get_if<WorkerTask>(&work_item_.task);
  if (task != nullptr && --task->slice_count > 0) return StartTask(*task, Dispatch::kWorker);
  work_item_ = {};  // Releases its banks and regions before the response is sent.
  if (!should_respond_) return OnReadyForInput();
  const absl::StatusOr<int64_t> bytes = SerializeResponse(handler_->response());
  handler_.reset();
  if (!bytes.ok()) return Fail(bytes.status());
  record_->sent_bytes = *bytes;
  OnResponse();
}

void CallRunner::Fail(const absl::Status& status) {
  work_item_ = {};
  handler_.reset();
  // A suspended client can delay the end of the call indefinitely.
  call_reservation_.Resize(0).IgnoreError();
  record_->code = status.code();
  const bool is_server_error = absl::IsInternal(status) || absl::IsUnavailable(status);
  spdlog::log(is_server_error ? spdlog::level::err : spdlog::level::debug, "{}: {}", method_->name,
              status.message());
  OnError(status);
}

}  // namespace narrowcast::server

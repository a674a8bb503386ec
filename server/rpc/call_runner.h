// The stages of a call that do not depend on its transport.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "server/rpc/service_context.h"

namespace narrowcast::server {

// A method, as one transport serves it.
struct Method {
  std::string_view name;
  std::unique_ptr<Handler> (*make_handler)(const HandlerContext&);
  Metrics::MethodSeries series;
};

// Authenticates, admits, validates, schedules, runs and measures the calls of one gRPC call or call
// socket. One stage runs at a time, on any thread. A subclass may destroy itself in OnError, so a
// method must not access its members after it has started the next stage.
class CallRunner {
 public:
  CallRunner(const CallRunner&) = delete;
  CallRunner& operator=(const CallRunner&) = delete;

 protected:
  struct Options {
    bool uses_info_budget = false;
    Dispatch dispatch = Dispatch::kWorker;
    int64_t max_response_bytes = INT64_MAX;  // For inline payloads.
  };

  // A message that the transport has received, or the end of a client stream.
  struct Input {
    int64_t bytes = 0;
    bool is_partial = false;  // More input follows before the response.
    // Parses the message into its argument. It is empty at the end of a client stream.
    std::optional<absl::FunctionRef<absl::Status(google::protobuf::Message&)>> parse;
  };

  CallRunner(const ServiceContext& context, Caller caller, const Options& options);
  virtual ~CallRunner() = default;

  const ServiceContext& context() const { return context_; }
  const ServerOptions& server_options() const { return context_.handler_context.options; }

  absl::Status Authenticate() const;

  // Admits a sequence of calls. Each then reserves work memory only once it has been received.
  absl::Status OpenStream();
  // Admits one call. `on_admitted` runs once there is memory to read its request.
  absl::Status RequestAdmission(absl::AnyInvocable<void()> on_admitted);

  // Starts the metrics of a call. `method` must outlive the call.
  void BeginCall(const Method& method);
  // Records the call, if one has begun, and releases its work memory.
  void EndCall();
  // Forgets the call without recording it.
  void DiscardCall() { record_.reset(); }
  void SetStatusCode(absl::StatusCode code);

  // Leads to exactly one call of OnReadyForInput, OnResponse or OnError.
  void ProcessInput(const Input& input);
  // Releases the call's resources, and calls OnError.
  void Fail(const absl::Status& status);

  // Stops the running task early. It is thread-safe, and applies to all later calls too.
  void Cancel();
  bool is_cancelled() const { return is_cancelled_; }

  virtual bool IsPastDeadline() const { return false; }
  // The transport must read the next message of a client stream.
  virtual void OnReadyForInput() {}
  // Stores `response`, which is destroyed before OnResponse is called, and returns its size.
  virtual absl::StatusOr<int64_t> SerializeResponse(
      const google::protobuf::MessageLite& response) = 0;
  virtual void OnResponse() = 0;
  virtual void OnError(const absl::Status& status) = 0;

 private:
  using Clock = std::chrono::steady_clock;

  absl::Status ReserveStreamBuffer();
  int64_t GetIdleStreamBytes() const;
  Clock::duration TakeElapsedTime();

  absl::Status ValidateAndReserve(const Input& input);
  absl::Status CheckQueueLength() const;
  absl::Status ReserveWorkMemory(int64_t bytes);
  absl::Status CheckCallIsActive() const;

  void StartTask(NoTask& task, Dispatch dispatch);
  void StartTask(InlineTask& task, Dispatch dispatch);
  void StartTask(WorkerTask& task, Dispatch dispatch);
  void StartTask(BatchedTask& task, Dispatch dispatch);
  void RunTask(TaskFunction& run);
  void OnComputeDone(const absl::Status& status);
  void CompleteWorkItem(const absl::Status& status);

  const ServiceContext& context_;
  const Caller caller_;
  const Options options_;
  // The reservations are declared before the memory that they account for, so that they outlive it.
  MemoryBudget::Reservation stream_reservation_;
  MemoryBudget::Reservation buffer_reservation_;
  MemoryBudget::Reservation call_reservation_;
  bool is_stream_ = false;
  const Method* method_ = nullptr;
  std::unique_ptr<Handler> handler_;
  WorkItem work_item_;
  bool should_respond_ = false;
  std::optional<CallRecord> record_;  // Empty while a stream is idle.
  Clock::time_point call_start_time_;
  Clock::time_point stage_start_time_;
  std::atomic<bool> is_cancelled_ = false;
};

}  // namespace narrowcast::server

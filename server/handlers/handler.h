// The transport-independent logic of each RPC method.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <variant>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"
#include "google/protobuf/message.h"
#include "narrowcast/backend.h"
#include "narrowcast/server.h"
#include "narrowcast/solver.h"
#include "server/banks/bank_store.h"
#include "server/banks/upload_registry.h"
#include "server/banks/weight_catalog.h"
#include "server/memory/region_registry.h"
#include "server/options.h"
#include "server/rpc/socket_tickets.h"
#include "server/scheduling/batcher.h"

namespace narrowcast::server {

// The objects that all handlers of one server share.
struct HandlerContext {
  const ServerOptions& options;
  Backend& backend;
  Solver& solver;
  BankStore& banks;
  BankStore& hessians;  // The same store as `banks` if they are in host memory.
  const RegionRegistry& regions;
  WeightCatalog& weights;
  UploadRegistry& uploads;
  SocketTickets& tickets;
  const bool is_cpu = backend.device().kind == "cpu";
};

inline absl::Status CheckElementCount(const ServerOptions& options, int64_t element_count,
                                      std::string_view tensor_name) {
  if (element_count <= options.max_elements) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "%s has %d elements, over the limit of %d; split the tensor, or raise --max-elements",
      tensor_name, element_count, options.max_elements));
}

using TaskFunction = absl::AnyInvocable<absl::Status()>;

// The response is already complete.
struct NoTask {};
// Runs on the thread that received the request, because it takes less time than waking a worker.
struct InlineTask {
  TaskFunction run;
};
// Runs on a thread of the work queue.
struct WorkerTask {
  TaskFunction run;
  bool is_tiny = false;     // A tiny task does not wait for the larger tasks of any client.
  int64_t slice_count = 1;  // `run` is called this many times, and is queued again for each.
};

// Returns the task of a call whose running time is proportional to `element_count`.
inline WorkerTask MakeWorkerTask(int64_t element_count, TaskFunction run, int64_t slice_count = 1) {
  constexpr int64_t kMaxTinyElements = 1 << 14;
  return {std::move(run), element_count <= kMaxTinyElements, slice_count};
}

// Runs in the batcher, in one multiplication with other calls on the same target.
struct BatchedTask {
  BatchTarget target;
  int64_t row_count;
  absl::AnyInvocable<BatchedCall()> prepare;
};

// The work that a validated request needs.
struct WorkItem {
  // The work memory to reserve before `task` starts, in addition to the received message.
  int64_t reserved_bytes = 0;
  std::variant<NoTask, InlineTask, WorkerTask, BatchedTask> task;
  int64_t response_bytes = 0;  // The size of the response's inline payloads.
  // True if `task` writes only the call's outputs, so that cancellation may stop it early.
  bool is_cancellable = false;
  // The regions that `task` accesses, by id.
  std::map<std::string, RegionRegistry::Handle> regions;
};

// Returns whether a multiplication with resident banks is small enough for SetSmallTask.
inline bool IsSmallCall(int64_t row_count) { return row_count <= Batcher::kMaxRows / 2; }

// Sets the task of a small multiplication, in which each row takes `row_multiply_adds`.
inline void SetSmallTask(const HandlerContext& context, BatchedTask task, int64_t row_multiply_adds,
                         WorkItem& item) {
  // This many multiply-adds take a CPU about as long as waking a worker.
  constexpr int64_t kMaxInlineMultiplyAdds = 1 << 18;
  if (!context.is_cpu || task.row_count * row_multiply_adds > kMaxInlineMultiplyAdds) {
    item.task = std::move(task);
    return;
  }
  item.task = InlineTask{[&backend = context.backend, task = std::move(task)]() mutable {
    return RunBatchedCalls(backend, task.target, {task.prepare()});
  }};
}

// Handles one call. Its methods and tasks never run concurrently.
class Handler {
 public:
  virtual ~Handler() = default;

  // Returns the message into which each incoming request is parsed.
  virtual google::protobuf::Message& request() = 0;

  // Validates request(). It runs on a gRPC thread, so it must not block, compute, or allocate a
  // size that the request specifies.
  virtual absl::StatusOr<WorkItem> ValidateRequest(const Caller& caller) = 0;

  // Returns the final work item of a client stream, after its last request.
  virtual absl::StatusOr<WorkItem> FinishStream() { return WorkItem{}; }

  // The response is complete once every work item has succeeded.
  virtual const google::protobuf::MessageLite& response() const = 0;
};

template <typename Request, typename Response>
class TypedHandler : public Handler {
 public:
  explicit TypedHandler(const HandlerContext& context) : context_(context) {}

  google::protobuf::Message& request() override { return request_; }
  const google::protobuf::MessageLite& response() const override { return response_; }

 protected:
  const HandlerContext& context_;
  Request request_;
  Response response_;
};

// Creates the handler of a unary method, with `validate` as its ValidateRequest. The returned work
// item may keep references to the arguments of `validate`.
template <typename Request, typename Response>
std::unique_ptr<Handler> MakeUnaryHandler(
    const HandlerContext& context,
    absl::StatusOr<WorkItem> (*validate)(const HandlerContext&, Request&, Response&)) {
  struct UnaryHandler : TypedHandler<Request, Response> {
    UnaryHandler(const HandlerContext& context, decltype(validate) validator)
        : TypedHandler<Request, Response>(context), validator(validator) {}
    absl::StatusOr<WorkItem> ValidateRequest(const Caller& /*caller*/) override {
      return validator(this->context_, this->request_, this->response_);
    }
    decltype(validate) validator;
  };
  return std::make_unique<UnaryHandler>(context, validate);
}

std::unique_ptr<Handler> MakeQuantizeHandler(const HandlerContext& context);
std::unique_ptr<Handler> MakeDequantizeHandler(const HandlerContext& context);
std::unique_ptr<Handler> MakeLinearHandler(const HandlerContext& context);
std::unique_ptr<Handler> MakeMlpHandler(const HandlerContext& context);
std::unique_ptr<Handler> MakeCastHandler(const HandlerContext& context);
std::unique_ptr<Handler> MakeLoadBankHandler(const HandlerContext& context);
std::unique_ptr<Handler> MakeGetBankHandler(const HandlerContext& context);
std::unique_ptr<Handler> MakeListBanksHandler(const HandlerContext& context);
std::unique_ptr<Handler> MakeDropBankHandler(const HandlerContext& context);
std::unique_ptr<Handler> MakeLoadHessianHandler(const HandlerContext& context);
std::unique_ptr<Handler> MakeGetHessianHandler(const HandlerContext& context);
std::unique_ptr<Handler> MakeDropHessianHandler(const HandlerContext& context);
std::unique_ptr<Handler> MakeSocketTicketHandler(const HandlerContext& context);
std::unique_ptr<Handler> MakeGetInfoHandler(const HandlerContext& context);
std::unique_ptr<Handler> MakeReflectionHandler(const HandlerContext& context);

}  // namespace narrowcast::server

// Runs the small calls that are queued on the same weights as one multiplication.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "narrowcast/backend.h"
#include "server/banks/bank_store.h"
#include "server/scheduling/work_queue.h"

namespace narrowcast::server {

// Calls can be in one batch if these fields are equal. A linear call sets only `banks.up`.
struct BatchTarget {
  Projections<BankStore::Handle> banks;
  GateLayout gate_layout = GateLayout::kNone;
  Activation activation;
};

using BatchedCall = std::variant<LinearCall, MlpCall>;

// Runs `calls`, which must all have the type that `target` implies, as one backend call.
absl::Status RunBatchedCalls(Backend& backend, const BatchTarget& target,
                             const std::vector<BatchedCall>& calls);

// The batcher has dedicated workers, so that small calls never queue behind large ones. Each target
// runs one batch at a time, and the calls that arrive meanwhile form the next batch, so no call
// waits for a timer. A batch takes its calls from the clients in round-robin order, and a bank
// does not wait for the batches of other banks. It is thread-safe, and its destructor runs the
// remaining calls.
class Batcher {
 public:
  // A batch with more rows is no more efficient and increases its callers' latency.
  static constexpr int64_t kMaxRows = 64;

  struct Request {
    BatchTarget target;  // Released before `on_done` runs.
    int64_t row_count;   // Activation rows times experts per row.
    // Runs immediately before the multiplication. On failure, the batch omits this call.
    absl::AnyInvocable<absl::StatusOr<BatchedCall>()> prepare;
    absl::AnyInvocable<void(const absl::Status&)> on_done;
  };

  // If `batching` is false, each batch has one call. `on_batch` receives each batch's call count.
  Batcher(Backend& backend, int worker_count, bool batching, std::function<void(int64_t)> on_batch)
      : backend_(backend),
        batching_(batching),
        on_batch_(std::move(on_batch)),
        queue_(worker_count) {}

  void Push(ClientId client, Request request, Dispatch dispatch = Dispatch::kWorker);

  // Returns the number of calls that have not started.
  int64_t size() const { return size_; }
  bool HasWaitingCall(ClientId client) const;

 private:
  // The addresses of up, gate and down, and then the other fields of a BatchTarget.
  using Key =
      std::tuple<uintptr_t, uintptr_t, uintptr_t, GateLayout, ActivationKind, float, float, float>;

  static Key MakeKey(const BatchTarget& target);
  void QueueNextBatch(const Key& key, Dispatch dispatch);
  void RunNextBatch(const Key& key);
  void RunBatch(std::vector<Request> batch);

  Backend& backend_;
  const bool batching_;
  const std::function<void(int64_t)> on_batch_;
  std::atomic<int64_t> size_ = 0;
  mutable std::mutex mutex_;
  // A target has an entry while one of its batches is queued or running.
  std::map<Key, FairQueue<Request>> pending_requests_;
  WorkQueue queue_;  // Declared last, so that its tasks finish first.
};

}  // namespace narrowcast::server

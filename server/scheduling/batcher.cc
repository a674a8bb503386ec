#include "server/scheduling/batcher.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace narrowcast::server {
namespace {

template <typename Call>
std::vector<Call> ExtractCalls(const std::vector<BatchedCall>& calls) {
  return {std::from_range, calls | std::views::transform([](const BatchedCall& call) {
                             return std::get<Call>(call);
                           })};
}

}  // namespace

absl::Status RunBatchedCalls(Backend& backend, const BatchTarget& target,
                             const std::vector<BatchedCall>& calls) {
  const auto& [gate, up, down] = target.banks;
  if (!down) return backend.Linear(*up->weights(), ExtractCalls<LinearCall>(calls));
  return backend.Mlp({gate ? gate->weights() : nullptr, up->weights(), down->weights()},
                     ExtractCalls<MlpCall>(calls));
}

Batcher::Key Batcher::MakeKey(const BatchTarget& target) {
  const auto get_address = [](const BankStore::Handle& bank) {
    return reinterpret_cast<uintptr_t>(bank.get());
  };
  const auto& [kind, alpha, up_offset, limit] = target.activation;
  return {get_address(target.banks.up),
          get_address(target.banks.gate),
          get_address(target.banks.down),
          target.gate_layout,
          kind,
          alpha,
          up_offset,
          limit};
}

void Batcher::Push(ClientId client, Request request, Dispatch dispatch) {
  ++size_;
  if (!batching_) {
    std::vector<Request> batch;
    batch.push_back(std::move(request));
    auto run_batch = [this, batch = std::move(batch)]() mutable { RunBatch(std::move(batch)); };
    return queue_.Push(client, std::move(run_batch), /*is_tiny=*/false, dispatch);
  }
  const Key key = MakeKey(request.target);
  std::unique_lock lock(mutex_);
  const auto [entry, is_new] = pending_requests_.try_emplace(key);
  entry->second.Push(client, std::move(request));
  lock.unlock();
  if (is_new) QueueNextBatch(key, dispatch);
}

bool Batcher::HasWaitingCall(ClientId client) const {
  if (!batching_) return queue_.HasWaitingTask(client);
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(pending_requests_, [client](const auto& entry) {
    return entry.second.CountItems(client) > 0;
  });
}

// Each `up` bank is one client of the work queue.
void Batcher::QueueNextBatch(const Key& key, Dispatch dispatch) {
  queue_.Push(std::get<0>(key), [this, key] { RunNextBatch(key); }, /*is_tiny=*/false, dispatch);
}

void Batcher::RunNextBatch(const Key& key) {
  std::unique_lock lock(mutex_);
  FairQueue<Request>& requests = pending_requests_.at(key);
  std::vector<Request> batch;
  int64_t row_count = 0;
  const auto fits = [&](ClientId /*client*/, const Request& request) {
    return batch.empty() || row_count + request.row_count <= kMaxRows;
  };
  while (std::optional<Request> request = requests.PopIf(fits)) {
    row_count += batch.emplace_back(*std::move(request)).row_count;
  }
  lock.unlock();
  RunBatch(std::move(batch));
  lock.lock();
  if (requests.empty()) {
    pending_requests_.erase(key);
  } else {
    QueueNextBatch(key, Dispatch::kWorker);
  }
}

void Batcher::RunBatch(std::vector<Request> batch) {
  size_ -= std::ssize(batch);
  std::vector<absl::Status> errors(batch.size());
  const absl::Status status = CatchBadAlloc([&] {
    std::vector<BatchedCall> calls;
    for (auto [request, error] : std::views::zip(batch, errors)) {
      const absl::StatusOr<BatchedCall> call = request.prepare();
      error = call.status();
      if (call.ok()) calls.push_back(*call);
    }
    if (calls.empty()) return absl::OkStatus();
    on_batch_(std::ssize(calls));
    return RunBatchedCalls(backend_, batch.front().target, calls);
  });
  for (Request& request : batch) request.target = {};
  for (size_t i = 0; i < batch.size(); ++i) batch[i].on_done(errors[i].ok() ? status : errors[i]);
}

}  // namespace narrowcast::server

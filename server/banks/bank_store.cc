#include "server/banks/bank_store.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "narrowcast/cancellation_scope.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::server {
namespace {

absl::Status MakeNotResidentError(std::string_view id) {
  return absl::NotFoundError(
      absl::StrFormat("bank %s is not resident on this server; load it with LoadBank", Quote(id)));
}

}  // namespace

// Adds its size to the store's usage until it is destroyed or ReleaseCharge is called.
struct BankStore::Entry : ResidentBank {
  Entry(const std::string& id, int64_t bytes, std::atomic<int64_t>& used_bytes)
      : ResidentBank{id, bytes, {}}, used_bytes(used_bytes) {
    used_bytes += bytes;
  }
  ~Entry() {
    content = {};
    ReleaseCharge();
  }

  void ReleaseCharge() { used_bytes -= std::exchange(charged_bytes, 0); }

  std::atomic<int64_t>& used_bytes;
  int64_t charged_bytes = bytes;
};

absl::Status BankStore::CheckFits(int64_t bytes) const {
  bytes = std::max(bytes, kMinBytes);
  if (bytes <= capacity_bytes_) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the bank needs %d bytes of bank memory, over the limit of %d; raise --bank-memory", bytes,
      capacity_bytes_));
}

absl::StatusOr<BankStore::Handle> BankStore::Add(const std::string& id, int64_t bytes, Loader load,
                                                 absl::FunctionRef<absl::Status()> validate) {
  NC_RETURN_IF_ERROR(CheckFits(bytes));
  bytes = std::max(bytes, kMinBytes);
  const CancellationScope no_cancellation(nullptr);  // A bank outlives the call that loads it.
  std::shared_ptr<Entry> entry;
  LruList evicted;
  for (bool is_validated = false; !entry; is_validated = true) {
    std::unique_lock lock(mutex_);
    load_finished_.wait(lock, [&] { return !loading_ids_.contains(id); });
    if (Handle resident = FindAndMarkUsed(id)) return resident;
    if (!is_validated && !HasCapacity(bytes)) {
      lock.unlock();
      NC_RETURN_IF_ERROR(validate());
      continue;
    }
    NC_RETURN_IF_ERROR(EvictUntilFits(bytes, evicted));
    entry = std::make_shared<Entry>(id, bytes, used_bytes_);
    loading_ids_.insert(id);
  }
  absl::Cleanup abort_load = [&] {
    const std::lock_guard lock(mutex_);
    loading_ids_.erase(id);
    load_finished_.notify_all();
  };
  for (; !evicted.empty(); evicted.pop_front()) {
    spdlog::debug("evicted bank {}", evicted.front()->id);
  }
  NC_ASSIGN_OR_RETURN(entry->content, load());
  spdlog::debug("loaded bank {}: {} bytes", id, bytes);
  const std::lock_guard lock(mutex_);
  entries_by_id_.emplace(id, lru_list_.insert(lru_list_.end(), entry));
  ++load_count_;
  std::move(abort_load).Cancel();
  loading_ids_.erase(id);
  load_finished_.notify_all();
  return entry;
}

absl::StatusOr<BankStore::Handle> BankStore::Find(std::string_view id) {
  if (Handle resident = FindOrNull(id)) return resident;
  return MakeNotResidentError(id);
}

BankStore::Handle BankStore::FindOrNull(std::string_view id) {
  const std::lock_guard lock(mutex_);
  return FindAndMarkUsed(id);
}

absl::Status BankStore::Drop(std::string_view id) {
  LruList dropped;  // Destroyed after the lock is released.
  const std::lock_guard lock(mutex_);
  const auto entry = entries_by_id_.find(id);
  if (entry == entries_by_id_.end()) return MakeNotResidentError(id);
  dropped.splice(dropped.end(), lru_list_, entry->second);
  entries_by_id_.erase(entry);
  return absl::OkStatus();
}

std::vector<BankStore::Handle> BankStore::List(std::string_view after_id, size_t limit,
                                               bool include_biases) const {
  std::vector<Handle> banks;
  const std::lock_guard lock(mutex_);
  for (auto it = entries_by_id_.upper_bound(after_id);
       it != entries_by_id_.end() && banks.size() < limit; ++it) {
    const ResidentBank& bank = **it->second;
    if (bank.weights() || (include_biases && bank.bias())) banks.push_back(*it->second);
  }
  return banks;
}

BankStore::Stats BankStore::stats() const {
  const std::lock_guard lock(mutex_);
  return {std::ssize(entries_by_id_), load_count_, eviction_count_};
}

bool BankStore::HasCapacity(int64_t bytes) const {
  return used_bytes_ + bytes <= capacity_bytes_ &&
         std::ssize(entries_by_id_) + std::ssize(loading_ids_) < max_count_;
}

BankStore::Handle BankStore::FindAndMarkUsed(std::string_view id) {
  const auto entry = entries_by_id_.find(id);
  if (entry == entries_by_id_.end()) return nullptr;
  lru_list_.splice(lru_list_.end(), lru_list_, entry->second);
  return *entry->second;
}

absl::Status BankStore::EvictUntilFits(int64_t bytes, LruList& evicted) {
  std::vector<LruList::iterator> victims;
  int64_t excess_bytes = used_bytes_ + bytes - capacity_bytes_;
  const auto exceeds_max_count = [&] {
    return std::ssize(entries_by_id_) + std::ssize(loading_ids_) - std::ssize(victims) >=
           max_count_;
  };
  for (auto it = lru_list_.begin();
       it != lru_list_.end() && (excess_bytes > 0 || exceeds_max_count()); ++it) {
    // A bank's first handle is created only under the mutex, so an unused bank stays unused.
    if (it->use_count() > 1) continue;
    victims.push_back(it);
    excess_bytes -= (*it)->bytes;
  }
  if (excess_bytes > 0) {
    return MakeBusyError(absl::StrFormat(
        "the bank needs %d bytes of bank memory, and banks in use leave %d of the limit of %d; "
        "retry later",
        bytes, bytes - excess_bytes, capacity_bytes_));
  }
  if (exceeds_max_count()) {
    return MakeBusyError(absl::StrFormat(
        "the server is at its limit of %d banks, and all are in use; retry later", max_count_));
  }
  eviction_count_ += std::ssize(victims);
  for (const LruList::iterator victim : victims) {
    (*victim)->ReleaseCharge();
    entries_by_id_.erase((*victim)->id);
    evicted.splice(evicted.end(), lru_list_, victim);
  }
  return absl::OkStatus();
}

}  // namespace narrowcast::server

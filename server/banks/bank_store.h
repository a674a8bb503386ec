#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "narrowcast/backend.h"

namespace narrowcast {
class FactoredHessian;
}

namespace narrowcast::server {

struct BiasBank {
  TensorSpec spec;
  std::vector<uint8_t> data;
};

struct ResidentBank {
  using Content = std::variant<std::unique_ptr<Bank>, std::unique_ptr<BiasBank>,
                               std::shared_ptr<const FactoredHessian>>;

  // Each returns null if the content has another type.
  const Bank* weights() const { return GetIf<0>(); }
  const BiasBank* bias() const { return GetIf<1>(); }
  const FactoredHessian* hessian() const { return GetIf<2>(); }

  std::string id;
  int64_t bytes;
  Content content;

 private:
  template <size_t kIndex>
  const std::variant_alternative_t<kIndex, Content>::element_type* GetIf() const {
    return content.index() == kIndex ? std::get<kIndex>(content).get() : nullptr;
  }
};

// An LRU cache of banks by id, with limits on their total size and count. It never evicts a bank
// that is in use. It is thread-safe, and must outlive its handles.
class BankStore {
 public:
  // A bank is in use while a handle to it exists.
  using Handle = std::shared_ptr<const ResidentBank>;
  using Loader = absl::FunctionRef<absl::StatusOr<ResidentBank::Content>()>;

  struct Stats {
    int64_t resident_count = 0;
    int64_t load_count = 0;
    int64_t eviction_count = 0;
  };

  // The minimum size that is charged for a bank.
  static constexpr int64_t kMinBytes = 4096;

  explicit BankStore(int64_t capacity_bytes, int64_t max_count = INT64_MAX)
      : capacity_bytes_(capacity_bytes), max_count_(max_count) {}

  // Fails with RESOURCE_EXHAUSTED if a bank of `bytes` exceeds the capacity.
  absl::Status CheckFits(int64_t bytes) const;

  // Returns the bank if it is resident. Otherwise evicts other banks as needed and calls `load`
  // without holding the lock; concurrent calls with the same `id` wait for it. Fails with a
  // retryable error if banks in use leave too little capacity. No bank is evicted unless `validate`
  // succeeds, so `validate` should reject all weights that `load` would reject.
  absl::StatusOr<Handle> Add(const std::string& id, int64_t bytes, Loader load,
                             absl::FunctionRef<absl::Status()> validate = absl::OkStatus);

  // Marks the bank as most recently used. Fails with NOT_FOUND unless it is resident.
  absl::StatusOr<Handle> Find(std::string_view id);

  // Like Find, but returns null instead of an error.
  Handle FindOrNull(std::string_view id);

  // Fails with NOT_FOUND unless the bank is resident. It stays charged while a handle exists.
  absl::Status Drop(std::string_view id);

  // Returns up to `limit` weight banks whose ids sort after `after_id`, in order of id.
  std::vector<Handle> List(std::string_view after_id, size_t limit,
                           bool include_biases = false) const;

  int64_t capacity_bytes() const { return capacity_bytes_; }
  int64_t max_count() const { return max_count_; }
  int64_t used_bytes() const { return used_bytes_; }
  Stats stats() const;

 private:
  struct Entry;
  using LruList = std::list<std::shared_ptr<Entry>>;

  // The caller of these methods must hold `mutex_`.
  Handle FindAndMarkUsed(std::string_view id);
  bool HasCapacity(int64_t bytes) const;
  absl::Status EvictUntilFits(int64_t bytes, LruList& evicted);

  const int64_t capacity_bytes_;
  const int64_t max_count_;
  std::atomic<int64_t> used_bytes_ = 0;  // Increases only under `mutex_`.
  mutable std::mutex mutex_;
  LruList lru_list_;  // The least recently used bank is first.
  std::map<std::string, LruList::iterator, std::less<>> entries_by_id_;
  std::set<std::string> loading_ids_;
  int64_t load_count_ = 0;
  int64_t eviction_count_ = 0;
  std::condition_variable load_finished_;
};

}  // namespace narrowcast::server

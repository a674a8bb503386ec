// Loads the tensors of a WeightSource into the bank store on demand.
#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "narrowcast/backend.h"
#include "narrowcast/weight_source.h"
#include "server/banks/bank_spec.h"
#include "server/banks/bank_store.h"
#include "server/memory/memory_budget.h"

namespace narrowcast::server {

// A name is either a tensor name or a comma-separated list of matrix names. A list denotes the
// row-wise concatenation of its matrices, padded with zero rows so that each matrix starts on a
// block boundary. This class is thread-safe.
class NamedBankLoader {
 public:
  // If `source` is null, no name exists.
  NamedBankLoader(std::shared_ptr<const WeightSource> source, Backend& backend, BankStore& banks,
                  MemoryBudget& budget)
      : source_(std::move(source)), backend_(backend), banks_(banks), budget_(budget) {}

  const WeightSource* source() const { return source_.get(); }

  // Does not block. Fails with NOT_FOUND for a name that is not in the source, and with
  // INVALID_ARGUMENT for matrices that cannot be concatenated.
  absl::StatusOr<BankSpec> GetSpec(const std::string& name) const;

  // Returns the id that `name` had when it was last read, or an empty string. Does not block.
  std::string GetKnownId(const std::string& name);

  // Returns null unless the bank is resident. Does not block.
  BankStore::Handle Find(const std::string& name);

  // Returns the bank, reading it through work memory if it is not resident. Concurrent calls for
  // one name share one read. Fails with DATA_LOSS if the source cannot provide valid weights.
  absl::StatusOr<BankStore::Handle> Load(const std::string& name);

 private:
  struct Part {
    std::string name;
    int64_t first_row;
  };
  struct ResolvedName {
    BankSpec spec;
    std::vector<Part> parts;
  };

  absl::StatusOr<ResolvedName> ResolveName(const std::string& name) const;
  absl::StatusOr<ResolvedName> ResolveList(const std::string& name) const;
  absl::Status ReadParts(const ResolvedName& resolved, const MutablePlanes& planes) const;
  absl::StatusOr<BankStore::Handle> LoadFromSource(const std::string& name);
  void CacheBankId(const std::string& name, const std::string& id);

  const std::shared_ptr<const WeightSource> source_;
  Backend& backend_;
  BankStore& banks_;
  MemoryBudget& budget_;
  std::mutex mutex_;
  std::map<std::string, std::string> ids_by_name_;
  std::set<std::string> loading_names_;
  std::condition_variable load_finished_;
};

}  // namespace narrowcast::server

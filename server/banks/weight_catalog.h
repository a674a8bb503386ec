// The weights that a server currently serves by name.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <stop_token>
#include <vector>

#include "absl/status/status.h"
#include "server/banks/named_bank_loader.h"

namespace narrowcast::server {

// Holds the loader of the current WeightSource. Replacing the source does not remove banks, so a
// call that names a bank's id continues to work while that bank is resident. It is thread-safe.
class WeightCatalog {
 public:
  struct State {
    std::vector<CheckpointState> checkpoints;  // As of the last CheckFiles or Replace.
    int64_t reload_count = 0;
    int64_t failed_reload_count = 0;
    bool has_last_reload_failed = false;

    int64_t CountChangedCheckpoints() const;
  };

  // If `source` is null, no name exists.
  WeightCatalog(std::shared_ptr<const WeightSource> source, Backend& backend, BankStore& banks,
                MemoryBudget& budget);

  // A call keeps one loader, so that a name has one meaning throughout the call.
  std::shared_ptr<NamedBankLoader> GetLoader() const;
  State GetState() const;

  // Makes every tensor of the current source resident. Fails with RESOURCE_EXHAUSTED, before it
  // reads any, unless all fit in the bank store, and with CANCELLED once `stop` is requested.
  absl::Status Preload(const std::stop_token& stop);

  // Replaces the source, after preloading it if `should_preload` is true. Keeps the current source
  // and returns the error if `source` is an error or cannot be preloaded.
  absl::Status Replace(absl::StatusOr<std::shared_ptr<const WeightSource>> source,
                       bool should_preload, const std::stop_token& stop);

  // Updates the state of the checkpoints, and logs each new change. It may block.
  void CheckFiles();

 private:
  absl::Status PreloadTensors(NamedBankLoader& loader, const std::stop_token& stop);

  Backend& backend_;
  BankStore& banks_;
  MemoryBudget& budget_;
  mutable std::mutex mutex_;
  std::shared_ptr<NamedBankLoader> loader_;
  State state_;
};

}  // namespace narrowcast::server

// The buffers of bank uploads, which several concurrent calls may share.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "narrowcast/server.h"
#include "server/banks/bank_spec.h"
#include "server/memory/memory_budget.h"

namespace narrowcast::server {

// A bank that is being assembled. Calls may write to disjoint ranges of it concurrently.
class Upload {
 public:
  Upload(BankSpec spec, std::string expected_id, int share_count)
      : spec_(std::move(spec)), expected_id_(std::move(expected_id)), share_count_(share_count) {}

  const BankSpec& spec() const { return spec_; }
  const std::string& expected_id() const { return expected_id_; }

  // The first call allocates the planes.
  MutablePlanes GetPlanes();

  // Records that one share is complete. Returns true if it was the last one.
  bool FinishShare() { return ++finished_count_ == share_count_; }

 private:
  friend class UploadRegistry;

  const BankSpec spec_;
  const std::string expected_id_;
  const int share_count_;
  std::atomic<int> finished_count_ = 0;
  std::optional<MemoryBudget::Reservation> reservation_;  // Set if the registry created this.
  std::mutex mutex_;
  std::unique_ptr<uint8_t[]> buffer_;
};

// Returns the limit of UploadShare.count.
int GetMaxUploadStreams(const ServerOptions& options);

// Matches the calls that have one UploadShare.upload_id. It is thread-safe.
class UploadRegistry {
 public:
  // Both must outlive the registry and its uploads.
  UploadRegistry(const ServerOptions& options, MemoryBudget& budget)
      : options_(options), budget_(budget) {}

  // Returns the upload of `share`. The first share reserves work memory for the whole bank. Fails
  // with INVALID_ARGUMENT for a share that is invalid or inconsistent with the previous ones.
  absl::StatusOr<std::shared_ptr<Upload>> Join(const v1::UploadShare& share, BankSpec spec,
                                               const std::string& expected_id, ClientId client);

  // Stops matching calls to `upload`, so that it is freed once its current calls have ended.
  void Remove(const Upload& upload);

  // Removes the uploads that have had no call for the stall timeout.
  void RemoveExpired();

 private:
  struct Entry {
    std::shared_ptr<Upload> upload;
    uint32_t joined_shares = 0;  // A bit mask.
    std::chrono::steady_clock::time_point last_use_time = std::chrono::steady_clock::now();
  };

  absl::Status ReserveMemory(Upload& upload, ClientId client);
  void RemoveIf(absl::FunctionRef<bool(Entry&)> predicate);

  const ServerOptions& options_;
  MemoryBudget& budget_;
  std::mutex mutex_;
  std::map<std::string, Entry> entries_;
};

}  // namespace narrowcast::server

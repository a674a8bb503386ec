#include "server/banks/upload_registry.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_format.h"
#include "narrowcast/element_error.h"
#include "narrowcast/status_macros.h"
#include "server/options.h"

namespace narrowcast::server {
namespace {

constexpr size_t kMaxUploadIdBytes = 64;
// An upload can outlive its calls, so each is charged enough to bound their number.
constexpr int64_t kMinUploadBytes = 64 << 10;

absl::Status CheckShare(const v1::UploadShare& share, int max_count) {
  if (share.upload_id().empty() || share.upload_id().size() > kMaxUploadIdBytes) {
    return absl::InvalidArgumentError(
        absl::StrFormat("share.upload_id must have from 1 to %d bytes, got %d", kMaxUploadIdBytes,
                        share.upload_id().size()));
  }
  if (share.index() >= 0 && share.index() < share.count() && share.count() <= max_count) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      "share needs a count from 1 to %d and an index below it, got count %d and index %d",
      max_count, share.count(), share.index()));
}

}  // namespace

MutablePlanes Upload::GetPlanes() {
  const PlaneSizes sizes = spec_.plane_sizes();
  const std::lock_guard lock(mutex_);
  if (!buffer_) buffer_ = std::make_unique_for_overwrite<uint8_t[]>(sizes.total());
  return sizes.SplitBuffer(buffer_.get());
}

int GetMaxUploadStreams(const ServerOptions& options) {
  return static_cast<int>(
      std::clamp<int64_t>(options.work_memory_bytes / options.max_message_bytes / 4, 1,
                          std::min<int64_t>(MemoryBudget::kMaxUnreadCalls, options.max_streams)));
}

absl::StatusOr<std::shared_ptr<Upload>> UploadRegistry::Join(const v1::UploadShare& share,
                                                             BankSpec spec,
                                                             const std::string& expected_id,
                                                             ClientId client) {
  NC_RETURN_IF_ERROR(CheckShare(share, GetMaxUploadStreams(options_)));
  const auto upload = std::make_shared<Upload>(std::move(spec), expected_id, share.count());
  const std::lock_guard lock(mutex_);
  if (!entries_.contains(share.upload_id())) {
    NC_RETURN_IF_ERROR(ReserveMemory(*upload, client));
    entries_[share.upload_id()].upload = upload;
  }
  Entry& entry = entries_.at(share.upload_id());
  const uint32_t share_bit = 1U << share.index();
  if ((entry.joined_shares & share_bit) != 0 || entry.upload->share_count_ != share.count() ||
      entry.upload->expected_id() != expected_id ||
      entry.upload->spec().plane_sizes() != upload->spec().plane_sizes()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "share %d must have a new index, and the count, format, shape, block and id of the other "
        "calls with its upload_id",
        share.index()));
  }
  entry.joined_shares |= share_bit;
  entry.last_use_time = std::chrono::steady_clock::now();
  return entry.upload;
}

// The upload holds its memory until its last call is admitted, so it must leave enough for that.
absl::Status UploadRegistry::ReserveMemory(Upload& upload, ClientId client) {
  const int64_t bytes = std::max(upload.spec().plane_sizes().total(), kMinUploadBytes);
  const int64_t other_bytes =
      budget_.used_bytes() + budget_.used_bytes(MemoryBudget::Lifetime::kLongLived);
  const int64_t margin_bytes =
      GetAdmissionBytes(options_) +
      std::max(GetAdmissionBytes(options_), options_.work_memory_bytes / 4);
  NC_RETURN_IF_ERROR(budget_.CheckFits(bytes));
  if (bytes + margin_bytes > options_.work_memory_bytes - other_bytes) {
    return MakeBusyError(absl::StrFormat(
        "an upload in shares needs %d bytes of work memory, and %d of the limit of %d are in use; "
        "upload with one call",
        bytes + margin_bytes, other_bytes, options_.work_memory_bytes));
  }
  return upload.reservation_.emplace(budget_, MemoryBudget::Lifetime::kCall, client).Resize(bytes);
}

void UploadRegistry::Remove(const Upload& upload) {
  RemoveIf([&](const Entry& entry) { return entry.upload.get() == &upload; });
}

void UploadRegistry::RemoveExpired() {
  const auto now = std::chrono::steady_clock::now();
  RemoveIf([&](Entry& entry) {
    if (entry.upload.use_count() > 1) entry.last_use_time = now;  // A call holds the upload.
    return now - entry.last_use_time > absl::ToChronoNanoseconds(options_.stall_timeout);
  });
}

void UploadRegistry::RemoveIf(absl::FunctionRef<bool(Entry&)> predicate) {
  std::vector<std::shared_ptr<Upload>> removed_uploads;  // Destroyed after the lock is released.
  const std::lock_guard lock(mutex_);
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    if (!predicate(entry->second)) {
      ++entry;
      continue;
    }
    removed_uploads.push_back(std::move(entry->second.upload));
    entry = entries_.erase(entry);
  }
}

}  // namespace narrowcast::server

#include "server/memory/region_registry.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>
#include <vector>

#include "absl/strings/str_format.h"
#include "narrowcast/element_error.h"
#include "narrowcast/names.h"
#include "narrowcast/platform/unix_socket.h"
#include "narrowcast/status_macros.h"
#include "narrowcast/v1/narrowcast.pb.h"
#include "narrowcast/wire/credentials.h"

namespace narrowcast::server {
namespace {

// Rejects files whose mapping could raise SIGBUS: those that can shrink, and those on hugetlbfs.
absl::StatusOr<struct stat> ValidateRegionFile(const FileDescriptor& file) {
  // Only memory files support seals. Checking them first avoids blocking on another file system.
  const int seals = fcntl(file.get(), F_GET_SEALS);
  struct statfs file_system{};
  if (seals < 0 || fstatfs(file.get(), &file_system) != 0 || file_system.f_type != TMPFS_MAGIC) {
    return absl::InvalidArgumentError("a region must be a plain memfd, without huge pages");
  }
  if ((seals & F_SEAL_SHRINK) == 0) {
    return absl::InvalidArgumentError("a region must be a memfd sealed with F_SEAL_SHRINK");
  }
  if ((seals & (F_SEAL_WRITE | F_SEAL_FUTURE_WRITE)) != 0 ||
      (fcntl(file.get(), F_GETFL) & O_ACCMODE) != O_RDWR) {
    return absl::InvalidArgumentError("a region must be open for reading and writing");
  }
  struct stat file_status{};
  if (fstat(file.get(), &file_status) != 0 || file_status.st_size == 0) {
    return absl::InvalidArgumentError("a region must not be empty");
  }
  return file_status;
}

}  // namespace

absl::Status MakeUnknownRegionError(std::string_view id) {
  return absl::FailedPreconditionError(absl::StrFormat(
      "region %s is not known to this server; register it again, or send the payload inline",
      Quote(id)));
}

RegionRegistry::~RegionRegistry() {
  thread_.request_stop();
  listener_.Interrupt();
}

absl::Status RegionRegistry::Listen() {
  NC_RETURN_IF_ERROR(listener_.Listen());
  key_ = wire::GenerateSecret();
  thread_ = std::jthread([this](const std::stop_token& stop) { RunPollLoop(stop); });
  return absl::OkStatus();
}

absl::StatusOr<RegionRegistry::Handle> RegionRegistry::Find(std::string_view id) const {
  const std::lock_guard lock(mutex_);
  const auto entry = regions_by_id_.find(id);
  if (entry == regions_by_id_.end()) return MakeUnknownRegionError(id);
  entry->second->last_use_time = Clock::now();
  return entry->second;
}

int64_t RegionRegistry::size() const {
  const std::lock_guard lock(mutex_);
  return std::ssize(regions_by_id_);
}

void RegionRegistry::RunPollLoop(const std::stop_token& stop) {
  const auto expiry_check_ms =
      static_cast<int>(std::clamp<int64_t>(idle_timeout_ / std::chrono::milliseconds(16), 1, 1000));
  while (!stop.stop_requested()) {
    std::vector<pollfd> poll_entries;
    poll_entries.reserve(regions_by_id_.size());
    for (const auto& [id, region] : regions_by_id_) {
      poll_entries.push_back({region->connection.get(), POLLIN});
    }
    listener_.AppendPollEntries(poll_entries);
    const int timeout_ms = regions_by_id_.empty() ? -1 : expiry_check_ms;
    if (poll(poll_entries.data(), poll_entries.size(), timeout_ms) < 0) continue;

    auto event = poll_entries.begin();
    for (auto entry = regions_by_id_.begin(); entry != regions_by_id_.end(); ++event) {
      Handle removed_region;  // Defers unmapping until the lock is released.
      const std::lock_guard lock(mutex_);
      if (event->revents != 0 || IsExpired(entry->second)) removed_region = entry->second;
      entry = removed_region ? regions_by_id_.erase(entry) : std::next(entry);
    }
    listener_.HandleEvents({event, poll_entries.end()}, [this](FileDescriptor connection) {
      HandleRequest(std::move(connection));
    });
  }
}

bool RegionRegistry::IsExpired(const Handle& region) const {
  const Clock::time_point now = Clock::now();
  if (region.use_count() > 1) region->last_use_time = now;  // A call holds the region.
  return now - region->last_use_time > idle_timeout_;
}

void RegionRegistry::HandleRequest(FileDescriptor connection) {
  const auto region = std::make_shared<Region>(budget_);
  region->connection = std::move(connection);
  v1::ShareRegionResponse response;
  if (const absl::Status status = ReceiveRegion(*region); status.ok()) {
    response.set_id(wire::GenerateSecret());
    const std::lock_guard lock(mutex_);
    regions_by_id_.emplace(response.id(), region);
  } else {
    spdlog::debug("rejected a region: {}", status.message());
    response.set_code(status.raw_code());
    response.set_message(status.message());
  }
  // The next poll detects a disconnected client.
  SendPacket(region->connection, response.SerializeAsString()).IgnoreError();
}

absl::Status RegionRegistry::ReceiveRegion(Region& region) const {
  NC_ASSIGN_OR_RETURN(const Packet packet, ReceivePacket(region.connection));
  v1::ShareRegionRequest request;
  if (!request.ParseFromString(packet.bytes) || !wire::ConstantTimeEquals(request.key(), key_)) {
    return absl::UnauthenticatedError("key must equal the region_key from GetInfo");
  }
  if (packet.files.size() != 1) {
    return absl::InvalidArgumentError("the request must carry exactly one descriptor");
  }
  NC_ASSIGN_OR_RETURN(const struct stat file_status, ValidateRegionFile(packet.files.front()));
  if (size() >= max_count_) {
    return MakeBusyError(absl::StrFormat("the server is at its limit of %d regions", max_count_));
  }
  NC_RETURN_IF_ERROR(region.reservation.Resize(file_status.st_size));
  NC_ASSIGN_OR_RETURN(region.memory, MapShared(packet.files.front(), file_status.st_size));
  region.pin = backend_.PinHostMemory(region.memory.get(), region.size());
  region.file_id = {file_status.st_dev, file_status.st_ino};
  return absl::OkStatus();
}

}  // namespace narrowcast::server

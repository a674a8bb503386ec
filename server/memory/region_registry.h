// Memory that clients on this host share with the server.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

#include "absl/status/statusor.h"
#include "narrowcast/backend.h"
#include "narrowcast/platform/file_descriptor.h"
#include "narrowcast/platform/memory_mapping.h"
#include "server/memory/memory_budget.h"
#include "server/rpc/packet_listener.h"

namespace narrowcast::server {

// The client can write to a region at any time, but cannot shrink it. The memory is unmapped before
// the connection closes, so the close tells the client that the server no longer accesses it.
struct Region {
  explicit Region(MemoryBudget& budget) : reservation(budget, MemoryBudget::Lifetime::kLongLived) {}

  int64_t size() const { return memory.get_deleter().bytes; }
  // Returns false once the client has closed or shut down the connection.
  bool is_open() const { return !connection.IsReadable(); }

  FileDescriptor connection;
  MemoryBudget::Reservation reservation;
  MemoryMapping memory;
  std::unique_ptr<HostMemoryPin> pin;     // It follows `memory`, so that it is destroyed first.
  std::pair<uint64_t, uint64_t> file_id;  // Device and inode. Two regions may map one file.
  // The registry's mutex guards this.
  mutable std::chrono::steady_clock::time_point last_use_time = std::chrono::steady_clock::now();
};

// Registers the regions that clients send over a unix socket, on its own thread. It is thread-safe.
class RegionRegistry {
 public:
  using Clock = std::chrono::steady_clock;
  using Handle = std::shared_ptr<const Region>;

  // `backend` and `budget` must outlive the registry and its handles. A region that no call has
  // used for `idle_timeout` is unregistered, which closes its connection.
  RegionRegistry(Backend& backend, MemoryBudget& budget, int64_t max_count,
                 Clock::duration idle_timeout)
      : backend_(backend), budget_(budget), max_count_(max_count), idle_timeout_(idle_timeout) {}
  ~RegionRegistry();

  // Starts accepting regions. Call this at most once, before other threads use the registry.
  absl::Status Listen();

  // Both are empty unless Listen has succeeded.
  const std::string& socket_name() const { return listener_.name(); }
  const std::string& key() const { return key_; }

  // Fails with FAILED_PRECONDITION for an unknown id.
  absl::StatusOr<Handle> Find(std::string_view id) const;

  int64_t size() const;

 private:
  void RunPollLoop(const std::stop_token& stop);
  bool IsExpired(const Handle& region) const;
  void HandleRequest(FileDescriptor connection);
  absl::Status ReceiveRegion(Region& region) const;

  Backend& backend_;
  MemoryBudget& budget_;
  const int64_t max_count_;
  const Clock::duration idle_timeout_;
  std::string key_;
  PacketListener listener_;
  mutable std::mutex mutex_;
  std::map<std::string, Handle, std::less<>> regions_by_id_;  // Only `thread_` modifies it.
  std::jthread thread_;
};

absl::Status MakeUnknownRegionError(std::string_view id);

}  // namespace narrowcast::server

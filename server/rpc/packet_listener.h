// Accepts connections on an abstract unix socket, which any local process can reach.
#pragma once

#include <poll.h>

#include <deque>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "narrowcast/platform/file_descriptor.h"

namespace narrowcast::server {

// Holds a bounded number of connections until each has sent its first packet, so that a peer
// without credentials costs no thread. One thread polls it; only Interrupt is thread-safe.
class PacketListener {
 public:
  // Binds a new, unguessable name.
  absl::Status Listen();

  // Empty unless Listen has succeeded.
  const std::string& name() const { return name_; }

  // Makes the current poll and all later ones return immediately.
  void Interrupt() const;

  void AppendPollEntries(std::vector<pollfd>& entries) const;

  // `entries` are the appended entries, after a poll. Passes each connection that is readable to
  // `on_ready`. The connection is non-blocking.
  void HandleEvents(std::span<const pollfd> entries,
                    absl::FunctionRef<void(FileDescriptor)> on_ready);

 private:
  std::string name_;
  FileDescriptor listener_;
  std::deque<FileDescriptor> pending_connections_;
};

}  // namespace narrowcast::server

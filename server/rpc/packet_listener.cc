#include "server/rpc/packet_listener.h"

#include <sys/socket.h>

#include <ranges>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "narrowcast/platform/unix_socket.h"
#include "narrowcast/status_macros.h"
#include "narrowcast/wire/credentials.h"
#include "narrowcast/wire/messages.h"

namespace narrowcast::server {
namespace {

// The limit on connections that have not sent a packet. Exceeding it closes the oldest one.
constexpr size_t kMaxPendingConnections = 64;

}  // namespace

absl::Status PacketListener::Listen() {
  std::string name = absl::StrCat(wire::kRegionSocketPrefix, wire::GenerateSecret());
  NC_ASSIGN_OR_RETURN(listener_, ListenUnixSocket(name));
  name_ = std::move(name);
  return absl::OkStatus();
}

void PacketListener::Interrupt() const {
  if (listener_) shutdown(listener_.get(), SHUT_RDWR);
}

void PacketListener::AppendPollEntries(std::vector<pollfd>& entries) const {
  for (const FileDescriptor& connection : pending_connections_) {
    entries.push_back({connection.get(), POLLIN});
  }
  entries.push_back({listener_.get(), POLLIN});
}

void PacketListener::HandleEvents(std::span<const pollfd> entries,
                                  absl::FunctionRef<void(FileDescriptor)> on_ready) {
  for (auto [connection, entry] : std::views::zip(pending_connections_, entries)) {
    if (entry.revents != 0) on_ready(std::move(connection));
  }
  std::erase_if(pending_connections_, [](const FileDescriptor& connection) { return !connection; });
  if (entries.back().revents != POLLIN) return;
  FileDescriptor connection(
      accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!connection) return absl::SleepFor(absl::Milliseconds(50));  // No descriptor is available.
  if (pending_connections_.size() == kMaxPendingConnections) pending_connections_.pop_front();
  pending_connections_.push_back(std::move(connection));
}

}  // namespace narrowcast::server

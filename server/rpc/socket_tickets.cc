#include "server/rpc/socket_tickets.h"

#include <algorithm>

#include "narrowcast/wire/credentials.h"

namespace narrowcast::server {
namespace {

// Exceeding this invalidates the oldest ticket.
constexpr size_t kMaxUnusedTickets = 1024;

}  // namespace

std::string SocketTickets::Create(const Caller& caller) {
  std::string ticket = wire::GenerateSecret();
  const std::lock_guard lock(mutex_);
  if (entries_.size() == kMaxUnusedTickets) entries_.pop_front();
  entries_.push_back({ticket, caller, Clock::now() + lifetime_});
  return ticket;
}

absl::StatusOr<Caller> SocketTickets::Redeem(std::string_view ticket) {
  const std::lock_guard lock(mutex_);
  const Clock::time_point now = Clock::now();
  while (!entries_.empty() && entries_.front().expiry_time < now) entries_.pop_front();
  const auto entry = std::ranges::find_if(entries_, [&](const Entry& candidate) {
    return wire::ConstantTimeEquals(ticket, candidate.ticket);
  });
  if (entry == entries_.end()) {
    return absl::UnauthenticatedError(
        "the ticket is unknown, used or expired; call CreateSocketTicket for each socket");
  }
  Caller caller = std::move(entry->caller);
  entries_.erase(entry);
  return caller;
}

}  // namespace narrowcast::server

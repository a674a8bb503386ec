#include "server/options.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/strings/str_format.h"
#include "narrowcast/names.h"
#include "narrowcast/platform/cgroup_limits.h"
#include "narrowcast/status_macros.h"
#include "narrowcast/wire/credentials.h"

namespace narrowcast {
namespace {

constexpr int64_t kMinMessageBytes = int64_t{4} << 10;
constexpr int64_t kMaxMessageBytes = int64_t{1} << 30;

absl::Status CheckCounts(const ServerOptions& options) {
  const std::tuple<const char*, int64_t, int64_t> count_options[] = {
      {"workers", options.workers, 1},
      {"max_regions", options.max_regions, 0},
      {"--bank-memory", options.bank_memory_bytes, 0},
      {"--max-waiting-calls", options.max_waiting_calls, 0},
      {"--max-elements", options.max_elements, 1},
      {"--max-banks", options.max_banks, 1},
      {"--max-streams", options.max_streams, 1},
      {"--max-connections", options.max_connections, 1}};
  for (const auto& [name, count, minimum] : count_options) {
    if (count >= minimum) continue;
    return absl::InvalidArgumentError(
        absl::StrFormat("%s must be at least %d, got %d", name, minimum, count));
  }
  return absl::OkStatus();
}

absl::Status CheckDurations(const ServerOptions& options) {
  const std::tuple<const char*, absl::Duration, absl::Duration> durations[] = {
      {"--stall-time", options.stall_timeout, absl::Milliseconds(1)},
      {"--refresh-time", options.refresh_interval, absl::Milliseconds(1)},
      {"--drain-delay", options.drain_delay, absl::ZeroDuration()},
      {"--drain-time", options.drain_timeout, absl::ZeroDuration()}};
  for (const auto& [name, duration, minimum] : durations) {
    if (duration >= minimum && duration <= absl::Hours(24)) continue;
    return absl::InvalidArgumentError(
        absl::StrFormat("%s must be from %v to 24h, got %v", name, minimum, duration));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ResolveOptions(ServerOptions& options) {
  if (options.listen.empty()) return absl::InvalidArgumentError("--listen needs an address");
  if (options.preload && !options.weights) {
    return absl::InvalidArgumentError("--preload needs --weights");
  }
  NC_RETURN_IF_ERROR(CheckCounts(options));
  NC_RETURN_IF_ERROR(CheckDurations(options));
  if (options.max_message_bytes < kMinMessageBytes ||
      options.max_message_bytes > kMaxMessageBytes) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "--max-message must be from 4KiB to 1GiB, got %d bytes", options.max_message_bytes));
  }
  if (options.bank_memory_bytes == 0) options.bank_memory_bytes = GetUsableMemoryBytes() / 2;
  const int64_t admission_bytes = server::GetAdmissionBytes(options);
  if (options.work_memory_bytes == 0) {
    options.work_memory_bytes = std::max(GetUsableMemoryBytes() / 4, admission_bytes);
  }
  if (options.work_memory_bytes < admission_bytes) {
    return absl::InvalidArgumentError(
        absl::StrFormat("--work-memory must be at least %d bytes for this --max-message, got %d",
                        admission_bytes, options.work_memory_bytes));
  }
  return absl::OkStatus();
}

bool server::HasClientCredentials(const ServerOptions& options) {
  return !options.client_ca_file.empty() || !options.token_file.empty() || !options.token.empty();
}

absl::StatusOr<std::vector<server::Address>> server::ParseListenAddresses(
    const ServerOptions& options) {
  const bool is_encrypted = !options.tls_cert_file.empty();
  const bool is_authenticated = HasClientCredentials(options);
  std::vector<Address> addresses;
  for (const std::string& text : options.listen) {
    NC_ASSIGN_OR_RETURN(Address address, Address::Parse(text));
    if (!wire::IsLocalAddress(text) && !options.insecure && !(is_encrypted && is_authenticated)) {
      return absl::InvalidArgumentError(
          absl::StrFormat("%s is not a loopback address, and anyone who can reach it could %s; "
                          "listen on 127.0.0.1, set --tls-cert and --tls-key with --token-file or "
                          "--client-ca, or pass --insecure if the network is trusted",
                          Quote(text), is_authenticated ? "read its traffic" : "use the server"));
    }
    NC_RETURN_IF_ERROR(address.CheckAvailable());
    addresses.push_back(std::move(address));
  }
  return addresses;
}

absl::StatusOr<server::Address> server::ParseTcpAddress(const std::string& text, const char* flag) {
  absl::StatusOr<Address> address = Address::Parse(text);
  if (address.ok() && !address->is_unix_socket()) return address;
  return absl::InvalidArgumentError(
      absl::StrFormat("%s must be host:port, got %s", flag, Quote(text)));
}

}  // namespace narrowcast

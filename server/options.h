// Validates the addresses in ServerOptions. Invalid addresses fail with INVALID_ARGUMENT.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "narrowcast/server.h"
#include "server/rpc/address.h"

namespace narrowcast::server {

// Returns the bytes reserved before a request is read: `max_message_bytes` each for the receive
// buffer, its contiguous copy and the response. The reservation is resized once the request is
// validated, and only a call with weights can need more.
inline int64_t GetAdmissionBytes(const ServerOptions& options) {
  return 3 * options.max_message_bytes;
}

// Returns the work memory limit for regions and open streams. The remainder suffices for one call.
inline int64_t GetMaxLongLivedBytes(const ServerOptions& options) {
  return std::min(options.work_memory_bytes / 2,
                  options.work_memory_bytes - GetAdmissionBytes(options));
}

// Returns the size limit of a packet on a call socket. Linux's default send buffer is 208 KiB.
inline int64_t GetMaxPacketBytes(const ServerOptions& options) {
  return std::min<int64_t>(options.max_message_bytes, 200 << 10);
}

// Returns whether a client needs a token or a certificate.
bool HasClientCredentials(const ServerOptions& options);

// Parses `options.listen`, and rejects a non-loopback address that lacks TLS or authentication.
// Fails with UNAVAILABLE if a unix socket path is in use.
absl::StatusOr<std::vector<Address>> ParseListenAddresses(const ServerOptions& options);

// Parses "host:port". `flag` names the option in errors.
absl::StatusOr<Address> ParseTcpAddress(const std::string& text, const char* flag);

}  // namespace narrowcast::server

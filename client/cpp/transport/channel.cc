#include "client/cpp/transport/channel.h"

#include <grpc/grpc.h>
#include <grpcpp/client_context.h>
#include <grpcpp/completion_queue.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <algorithm>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "narrowcast/client.h"
#include "narrowcast/names.h"
#include "narrowcast/platform/thread_capacity.h"
#include "narrowcast/status_macros.h"
#include "narrowcast/wire/credentials.h"
#include "narrowcast/wire/status.h"

namespace narrowcast {
namespace client {
namespace {

grpc::ChannelArguments MakeChannelArguments(absl::Duration connect_timeout,
                                            const std::string& server_name) {
  grpc::ChannelArguments arguments;
  if (!server_name.empty()) arguments.SetSslTargetNameOverride(server_name);
  arguments.SetMaxReceiveMessageSize(-1);  // The server limits the response size.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, wire::kKeepaliveMs);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 500);
  // Despite its name, MIN_RECONNECT_BACKOFF is the timeout of one connection attempt.
  const absl::Duration attempt_timeout =
      std::clamp(connect_timeout, absl::Seconds(1), absl::Seconds(20));
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS,
                   static_cast<int>(absl::ToInt64Milliseconds(attempt_timeout)));
  return arguments;
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> ReadTlsCredentials(const Tls& tls) {
  if (tls.cert_file.empty() != tls.key_file.empty()) {
    return absl::InvalidArgumentError("cert_file and key_file must both be set, got only one");
  }
  grpc::SslCredentialsOptions pem;
  if (!tls.ca_file.empty()) {
    NC_ASSIGN_OR_RETURN(pem.pem_root_certs, wire::ReadCertificates(tls.ca_file));
  }
  if (!tls.cert_file.empty()) {
    NC_ASSIGN_OR_RETURN(const wire::Identity identity,
                        wire::ReadIdentity(tls.cert_file, tls.key_file));
    pem.pem_cert_chain = identity.certificates;
    pem.pem_private_key = identity.key;
  }
  return grpc::SslCredentials(pem);
}

}  // namespace

absl::StatusOr<Channel> Channel::Open(std::string_view address, const Credentials& credentials,
                                      absl::Duration connect_timeout) {
  if (address.find(':') == address.npos) {
    return absl::InvalidArgumentError(
        absl::StrCat("an address must be host:port or unix:PATH, got ", Quote(address)));
  }
  if (grpc_is_initialized() == 0) NC_RETURN_IF_ERROR(CheckGrpcThreadCapacity());
  Channel channel;
  channel.address_ = address;
  channel.connect_timeout_ = connect_timeout;
  channel.encrypted_ = credentials.tls && !address.starts_with("unix:");
  if (!credentials.token.empty()) {
    if (!channel.encrypted_ && !wire::IsLocalAddress(address) && !credentials.insecure) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "the token would travel in plaintext to %s, which is not a loopback address; use TLS "
          "(--tls or --tls-ca), or pass --insecure if the network is trusted",
          Quote(address)));
    }
    NC_ASSIGN_OR_RETURN(const auto tokens, wire::ParseTokens(credentials.token, "the token"));
    channel.authorization_ = absl::StrCat(wire::kBearer, tokens.front());
  }
  std::string server_name;
  auto channel_credentials = grpc::InsecureChannelCredentials();
  if (channel.encrypted_) {
    const Tls& tls = *credentials.tls;
    NC_ASSIGN_OR_RETURN(channel_credentials, ReadTlsCredentials(tls));
    channel.has_certificate_ = !tls.cert_file.empty();
    server_name = tls.server_name;
  }
  channel.probe_ = std::make_shared<LivenessProbe>(
      std::clamp(3 * connect_timeout, absl::Seconds(1), absl::Seconds(10)),
      [target = channel.address_, channel_credentials, server_name](absl::Duration timeout) {
        return grpc::CreateCustomChannel(target, channel_credentials,
                                         MakeChannelArguments(timeout, server_name));
      });
  grpc::ChannelArguments arguments = MakeChannelArguments(connect_timeout, server_name);
  arguments.SetSocketMutator(SocketTracker::MakeMutator(channel.sockets_));
  channel.channel_ = grpc::CreateCustomChannel(channel.address_, channel_credentials, arguments);
  return channel;
}

void Channel::Authorize(grpc::ClientContext& context) const {
  if (!authorization_.empty()) context.AddMetadata(wire::kAuthorizationHeader, authorization_);
}

bool Channel::WaitUntilDeadline(absl::Time deadline,
                                absl::FunctionRef<bool(absl::Time)> try_wait) const {
  constexpr absl::Duration kPollInterval = absl::Milliseconds(500);
  const absl::Time start = absl::Now();
  for (absl::Time now = start; !try_wait(std::min(deadline, now + kPollInterval));
       now = absl::Now()) {
    if (absl::Now() >= deadline) return false;
    if (probe_->DetectSuspendedServer(start, deadline)) {
      sockets_->ShutDownSockets(SocketTracker::Filter::kAll);
    }
  }
  return true;
}

void Channel::WaitUntilDone(absl::Time deadline,
                            absl::FunctionRef<bool(absl::Time)> try_wait) const {
  constexpr absl::Duration kGracePeriod = absl::Milliseconds(200);
  while (!WaitUntilDeadline(std::max(deadline, absl::Now()) + kGracePeriod, try_wait)) {
    sockets_->ShutDownSockets(SocketTracker::Filter::kFull);
  }
}

Channel::Event Channel::WaitForEvent(grpc::CompletionQueue& queue, absl::Time deadline) const {
  Event event;
  WaitUntilDone(deadline, [&](absl::Time wait_deadline) {
    return queue.AsyncNext(&event.tag, &event.ok, absl::ToChronoTime(wait_deadline)) !=
           grpc::CompletionQueue::TIMEOUT;
  });
  return event;
}

absl::Status Channel::MakeUnavailableError(const absl::Status& error) const {
  return absl::UnavailableError(
      absl::StrCat(DiagnoseError(error.message()), " (", error.message(), ")"));
}

std::string Channel::DiagnoseError(std::string_view message) const {
  const auto contains = [&](std::string_view substring) {
    return absl::StrContainsIgnoreCase(message, substring);
  };
  const std::string server = "the server at " + Quote(address_);
  if (contains("the proxy reached no replica")) {
    return "the proxy at " + Quote(address_) + " cannot reach any replica; read its log";
  }
  if (contains("timed out before receiving SETTINGS") || contains("Handshake timed out")) {
    return server + " accepts connections but does not respond; it is suspended or overloaded";
  }
  if (contains("wrong version number")) return server + " does not use TLS; connect without it";
  if (contains("certificate verify failed")) {
    return server + " has a certificate that is not trusted; pass its CA with --tls-ca";
  }
  if (contains("Hostname Verification") || contains("Peer name")) {
    return server + " has a certificate for another name; pass that name with --tls-server-name";
  }
  // A gRPC server that rejects a handshake closes the connection without a reason.
  const bool handshake_closed =
      contains("failed to connect") && !address_.starts_with("unix:") &&
      (contains("Socket closed") || contains("reset by peer") || contains("Broken pipe"));
  if (!handshake_closed) {
    return absl::StrFormat("no server responds at %s; start one with `narrowcast serve`",
                           Quote(address_));
  }
  if (!encrypted_) {
    return server +
           " closes the connection, as a TLS port does on plaintext; use TLS (--tls or --tls-ca)";
  }
  return server + (has_certificate_
                       ? " closes the connection, as it does on a client certificate that is "
                         "unknown to it or has expired"
                       : " closes the connection, as it does when it needs a client certificate; "
                         "pass --client-cert and --client-key");
}

}  // namespace client

absl::StatusOr<std::string> ReadToken(const std::string& path) {
  NC_ASSIGN_OR_RETURN(const std::vector<std::string> tokens, wire::ReadTokens(path));
  return tokens.front();
}

absl::Status CheckHealth(std::string_view address, const std::optional<Tls>& tls,
                         absl::Duration timeout, std::string_view service) {
  NC_ASSIGN_OR_RETURN(const auto channel, client::Channel::Open(address, {.tls = tls}, timeout));
  const absl::StatusOr<bool> is_serving =
      client::QueryHealth(channel.get(), absl::Now() + timeout, service);
  if (absl::IsNotFound(is_serving.status())) return is_serving.status();
  if (!is_serving.ok()) return channel.MakeUnavailableError(is_serving.status());
  return *is_serving ? absl::OkStatus() : absl::UnavailableError("NOT_SERVING");
}

}  // namespace narrowcast

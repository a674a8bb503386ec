#include "client/cpp/transport/connection.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::client {
namespace {

ServerInfo ReadServerInfo(const v1::GetInfoResponse& response) {
  const v1::Limits& limits = response.limits();
  ServerInfo info{.version = response.version(),
                  .device = response.device(),
                  .device_name = response.device_name(),
                  .max_message_bytes = limits.max_message_bytes(),
                  .piece_bytes = limits.piece_bytes(),
                  .work_memory_bytes = limits.work_memory_bytes(),
                  .bank_memory_bytes = limits.bank_memory_bytes(),
                  .max_waiting_calls = limits.max_waiting_calls(),
                  .max_elements = limits.max_elements(),
                  .max_banks = limits.max_banks(),
                  .max_streams = limits.max_streams(),
                  .max_connections = limits.max_connections(),
                  .max_upload_streams = limits.max_upload_streams(),
                  .reload_count = response.reload_count()};
  for (const v1::CheckpointInfo& checkpoint : response.checkpoints()) {
    info.checkpoints.push_back(
        {checkpoint.prefix(), checkpoint.tensor_count(), checkpoint.changed()});
  }
  for (const v1::FormatInfo& format : response.formats()) info.formats.push_back(format.name());
  for (const v1::DtypeInfo& dtype : response.dtypes()) info.dtypes.push_back(dtype.name());
  return info;
}

}  // namespace

absl::StatusOr<std::shared_ptr<Connection>> Connection::Open(std::string_view address,
                                                             const ClientOptions& options) {
  if (options.pieces_in_flight < 1 || options.piece_bytes < 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "pieces_in_flight must be positive and piece_bytes non-negative, got %d and %d",
        options.pieces_in_flight, options.piece_bytes));
  }
  NC_ASSIGN_OR_RETURN(Channel channel,
                      Channel::Open(address, options.credentials, options.connect_timeout));
  auto connection = std::make_shared<Connection>(options, std::move(channel));
  const CallContext context{connection->ComputeDeadline({})};
  v1::GetInfoResponse response;
  NC_RETURN_IF_ERROR(connection->pipeline.CallMethod(context, v1::GetInfoRequest(), response));
  const ServerInfo& info = connection->info = ReadServerInfo(response);
  connection->pipeline.streams().SetServerLimit(info.max_streams);
  // Three quarters of a message remain available for a bias or for weights.
  connection->chunk_bytes = std::max<int64_t>(
      1, options.piece_bytes == 0 ? info.piece_bytes
                                  : std::min(options.piece_bytes, info.max_message_bytes / 4));
  return connection;
}

}  // namespace narrowcast::client

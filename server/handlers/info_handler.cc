// The handler of GetInfo.
#include <algorithm>

#include "narrowcast/names.h"
#include "narrowcast/wire/messages.h"
#include "server/handlers/handler.h"

namespace narrowcast::server {
namespace {

// A chunk of this size fits in cache, and is below a gRPC client's default 4 MiB receive limit.
constexpr int64_t kPreferredChunkBytes = int64_t{2} << 20;

void WriteLimits(const ServerOptions& options, v1::Limits* limits) {
  limits->set_max_message_bytes(options.max_message_bytes);
  limits->set_piece_bytes(std::min(kPreferredChunkBytes, options.max_message_bytes / 4));
  limits->set_max_rank(kMaxRank);
  limits->set_work_memory_bytes(options.work_memory_bytes);
  limits->set_bank_memory_bytes(options.bank_memory_bytes);
  limits->set_max_waiting_calls(options.max_waiting_calls);
  limits->set_max_regions(options.max_regions);
  limits->set_region_memory_bytes(GetMaxLongLivedBytes(options));
  limits->set_max_elements(options.max_elements);
  limits->set_max_banks(options.max_banks);
  limits->set_max_streams(options.max_streams);
  limits->set_max_connections(options.max_connections);
  limits->set_max_upload_streams(GetMaxUploadStreams(options));
}

void WriteFormatInfo(const Format& format, v1::FormatInfo* entry) {
  entry->set_name(format.name);
  if (*format.alias != '\0') entry->add_aliases(format.alias);
  entry->set_element(ToString(format.element));
  entry->set_scale(ToString(format.scale));
  wire::WriteBlock(format.block, entry->mutable_block());
  entry->set_fixed_block(format.fixed_block);
  entry->set_codes_per_byte(format.codes_per_byte());
  entry->set_has_global_scale(format.has_global_scale());
  for (const std::string& rule : ListRuleNames(format)) entry->add_rules(rule);
  if (format.has_target()) entry->set_target(format.target);
  entry->set_supports_calibration(format.supports_calibration());
}

absl::StatusOr<WorkItem> GetInfo(const HandlerContext& context, v1::GetInfoRequest& /*request*/,
                                 v1::GetInfoResponse& response) {
  const Device device = context.backend.device();
  response.set_version(NARROWCAST_VERSION);
  response.set_device(device.kind);
  response.set_device_name(device.name);
  response.set_region_socket(context.regions.socket_name());
  response.set_region_key(context.regions.key());
  WriteLimits(context.options, response.mutable_limits());
  for (const Format& format : kFormats) WriteFormatInfo(format, response.add_formats());
  for (const DtypeInfo& dtype : kDtypes) {
    v1::DtypeInfo* entry = response.add_dtypes();
    entry->set_name(dtype.name);
    entry->set_bytes(dtype.bytes);
  }
  const WeightCatalog::State weights = context.weights.GetState();
  response.set_reload_count(weights.reload_count);
  for (const CheckpointState& checkpoint : weights.checkpoints) {
    v1::CheckpointInfo* entry = response.add_checkpoints();
    entry->set_prefix(checkpoint.prefix);
    entry->set_tensor_count(checkpoint.tensor_count);
    entry->set_changed(!checkpoint.status.ok());
  }
  return WorkItem{};
}

}  // namespace

std::unique_ptr<Handler> MakeGetInfoHandler(const HandlerContext& context) {
  return MakeUnaryHandler(context, GetInfo);
}

}  // namespace narrowcast::server

#include "server/metrics/metrics_collector.h"

#include <filesystem>
#include <iterator>
#include <system_error>
#include <utility>

#include "narrowcast/platform/cgroup_limits.h"

namespace narrowcast::server {

std::vector<MetricSample> CollectMetrics(const HandlerContext& context, const ServerState& state) {
  std::vector<MetricSample> samples;
  const auto add_sample = [&](const char* name, const char* help, int64_t value,
                              std::map<std::string, std::string> labels = {}) {
    samples.push_back({name, help, static_cast<double>(value), std::move(labels)});
  };
  const auto add_pool_samples = [&](const char* name, const char* help, int64_t work_bytes,
                                    int64_t shared_bytes, int64_t bank_bytes) {
    add_sample(name, help, work_bytes, {{"pool", "work"}});
    add_sample(name, help, shared_bytes, {{"pool", "shared"}});
    add_sample(name, help, bank_bytes, {{"pool", "bank"}});
  };
  const ServerOptions& options = context.options;
  const ServerUsage& usage = state.usage;
  const BankStore::Stats bank_stats = context.banks.stats();
  const Device device = context.backend.device();

  add_sample(
      "narrowcast_info", "The version and the device.", 1,
      {{"version", NARROWCAST_VERSION}, {"device", device.kind}, {"device_name", device.name}});
  for (const auto& [fallback, reason] :
       {std::pair{Fallback::kNoGpu, "no_gpu"}, {Fallback::kGpuFailed, "gpu_failed"}}) {
    add_sample("narrowcast_device_fallback", "1 if --device auto selected the CPU for this reason.",
               options.fallback == fallback, {{"reason", reason}});
  }
  add_sample("narrowcast_serving", "1, or 0 while the server is preloading or stopping.",
             state.is_serving);
  add_sample("narrowcast_banks", "Resident banks.", bank_stats.resident_count);
  add_sample("narrowcast_bank_loads_total", "Banks loaded.", bank_stats.load_count);
  add_sample("narrowcast_bank_evictions_total", "Banks evicted from the cache.",
             bank_stats.eviction_count);
  add_sample("narrowcast_regions", "Registered shared memory regions.", usage.region_count);
  add_sample("narrowcast_call_sockets", "Open call sockets.", usage.socket_count);
  const WeightCatalog::State weights = context.weights.GetState();
  add_sample("narrowcast_changed_checkpoints",
             "Served checkpoints with a file that has changed since it was opened.",
             weights.CountChangedCheckpoints());
  for (const auto& [count, result] :
       {std::pair{weights.reload_count, "ok"}, {weights.failed_reload_count, "failed"}}) {
    add_sample("narrowcast_weights_reloads_total", "Reloads of the served checkpoints.", count,
               {{"result", result}});
  }
  add_sample("narrowcast_weights_reload_failed", "1 if the last reload failed.",
             weights.has_last_reload_failed);
  add_sample("narrowcast_waiting_calls", "Calls that wait for work memory.", usage.waiting_calls);
  add_sample("narrowcast_waiting_calls_limit", "The maximum length of each queue.",
             options.max_waiting_calls);
  add_sample("narrowcast_queued_calls", "Calls that wait for a worker.", usage.queued_calls);
  add_pool_samples(
      "narrowcast_memory_bytes", "Reserved memory. The work pool includes the shared pool.",
      usage.work_bytes + usage.long_lived_bytes, usage.long_lived_bytes, usage.bank_bytes);
  add_pool_samples("narrowcast_memory_limit_bytes", "The limit of each pool.",
                   options.work_memory_bytes, GetMaxLongLivedBytes(options),
                   options.bank_memory_bytes);
  if (state.certificate_expiry) {
    add_sample("narrowcast_tls_expiry_timestamp_seconds", "Expiry time of the active certificate.",
               absl::ToUnixSeconds(*state.certificate_expiry));
  }

  std::error_code ignored_error;
  add_sample(
      "process_open_fds", "Open file descriptors.",
      std::distance(std::filesystem::directory_iterator("/proc/self/fd", ignored_error), {}));
  add_sample("process_resident_memory_bytes", "Resident memory.", GetResidentBytes());
  add_sample("process_start_time_seconds", "Start time of the server.",
             absl::ToUnixSeconds(state.start_time));
  return samples;
}

}  // namespace narrowcast::server

#include "server/metrics/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/exposer.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <stdexcept>
#include <utility>

namespace narrowcast::server {
namespace {

using BucketBounds = prometheus::Histogram::BucketBoundaries;
using prometheus::Labels;

prometheus::Counter& AddCounter(prometheus::Registry& registry, const char* name, const char* help,
                                const Labels& labels = {}) {
  return prometheus::BuildCounter().Name(name).Help(help).Register(registry).Add(labels);
}

prometheus::Histogram& AddHistogram(prometheus::Registry& registry, const char* name,
                                    const char* help, const Labels& labels,
                                    const BucketBounds& bounds) {
  return prometheus::BuildHistogram().Name(name).Help(help).Register(registry).Add(labels, bounds);
}

class SampleCollectable final : public prometheus::Collectable {
 public:
  explicit SampleCollectable(std::function<std::vector<MetricSample>()> collect)
      : collect_(std::move(collect)) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    using prometheus::MetricType;
    std::vector<prometheus::MetricFamily> families;
    for (const auto& [name, help, value, labels] : collect_()) {
      if (families.empty() || families.back().name != name) {
        const bool is_counter = std::string_view(name).ends_with("_total");
        families.push_back({name, help, is_counter ? MetricType::Counter : MetricType::Gauge});
      }
      prometheus::ClientMetric& metric = families.back().metric.emplace_back();
      metric.counter.value = metric.gauge.value = value;
      for (const auto& [key, label_value] : labels) metric.label.push_back({key, label_value});
    }
    return families;
  }

 private:
  const std::function<std::vector<MetricSample>()> collect_;
};

}  // namespace

Metrics::Metrics()
    : registry_(std::make_shared<prometheus::Registry>()),
      batch_sizes_(AddHistogram(*registry_, "narrowcast_batch_calls",
                                "Small linear or Mlp calls that ran as one multiplication.", {},
                                {1, 2, 4, 8, 16, 32, 64})),
      stalled_calls_(
          AddCounter(*registry_, "narrowcast_stalled_calls_total",
                     "Calls cancelled because their client stopped sending or receiving.")) {}

Metrics::MethodSeries Metrics::AddMethod(std::string_view name) {
  const Labels labels = {{"method", std::string(name)}};
  const auto add_timer = [&](const char* metric, const char* help) {
    return &AddHistogram(*registry_, metric, help, labels,
                         {1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30});
  };
  MethodSeries series{
      .received_bytes = &AddCounter(*registry_, "narrowcast_received_bytes_total",
                                    "Request bytes, excluding shared regions.", labels),
      .sent_bytes = &AddCounter(*registry_, "narrowcast_sent_bytes_total",
                                "Response bytes, excluding shared regions.", labels),
      .total_time = add_timer("narrowcast_call_seconds", "Time from arrival to completion."),
      .queue_time = add_timer("narrowcast_queue_seconds", "Time waiting for memory and a worker."),
      .compute_time = add_timer("narrowcast_compute_seconds", "Time spent in the kernels.")};
  for (size_t code = 0; code < series.calls.size(); ++code) {
    Labels call_labels = labels;
    call_labels["code"] = absl::StatusCodeToString(static_cast<absl::StatusCode>(code));
    series.calls[code] =
        &AddCounter(*registry_, "narrowcast_calls_total", "Completed calls.", call_labels);
  }
  return series;
}

void Metrics::CountCall(const MethodSeries& series, const CallRecord& call) {
  series.calls[static_cast<size_t>(call.code)]->Increment();
  series.received_bytes->Increment(static_cast<double>(call.received_bytes));
  series.sent_bytes->Increment(static_cast<double>(call.sent_bytes));
  series.total_time->Observe(call.total_time.count());
  series.queue_time->Observe(call.queue_time.count());
  if (call.compute_time.count() > 0) series.compute_time->Observe(call.compute_time.count());
  message_bytes_ += call.received_bytes + call.sent_bytes;
}

void Metrics::CountBatch(int64_t call_count) {
  batch_sizes_.Observe(static_cast<double>(call_count));
}

void Metrics::CountStall() { stalled_calls_.Increment(); }

std::optional<Metrics::Listener> Metrics::Listen(
    const std::string& address, std::function<std::vector<MetricSample>()> collect) const {
  Listener listener{.samples = std::make_shared<SampleCollectable>(std::move(collect))};
  try {
    // A peer that connects and sends no request blocks one thread until the timeout.
    listener.exposer = std::make_shared<prometheus::Exposer>(std::vector<std::string>{
        "listening_ports", address, "num_threads", "4", "request_timeout_ms", "3000"});
  } catch (const std::runtime_error&) {
    return std::nullopt;
  }
  listener.exposer->RegisterCollectable(registry_);
  listener.exposer->RegisterCollectable(listener.samples);
  listener.port = listener.exposer->GetListeningPorts().front();
  return listener;
}

}  // namespace narrowcast::server

#include "server/banks/weight_catalog.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "narrowcast/element_error.h"
#include "narrowcast/status_macros.h"
#include "server/scheduling/work_queue.h"

namespace narrowcast::server {

int64_t WeightCatalog::State::CountChangedCheckpoints() const {
  return std::ranges::count_if(
      checkpoints, [](const CheckpointState& checkpoint) { return !checkpoint.status.ok(); });
}

WeightCatalog::WeightCatalog(std::shared_ptr<const WeightSource> source, Backend& backend,
                             BankStore& banks, MemoryBudget& budget)
    : backend_(backend),
      banks_(banks),
      budget_(budget),
      loader_(std::make_shared<NamedBankLoader>(std::move(source), backend, banks, budget)) {
  CheckFiles();
}

std::shared_ptr<NamedBankLoader> WeightCatalog::GetLoader() const {
  const std::lock_guard lock(mutex_);
  return loader_;
}

WeightCatalog::State WeightCatalog::GetState() const {
  const std::lock_guard lock(mutex_);
  return state_;
}

absl::Status WeightCatalog::Preload(const std::stop_token& stop) {
  return PreloadTensors(*GetLoader(), stop);
}

absl::Status WeightCatalog::Replace(absl::StatusOr<std::shared_ptr<const WeightSource>> source,
                                    bool should_preload, const std::stop_token& stop) {
  absl::Status status = source.status();
  auto loader = std::make_shared<NamedBankLoader>(std::move(source).value_or(nullptr), backend_,
                                                  banks_, budget_);
  if (status.ok() && should_preload) status = PreloadTensors(*loader, stop);
  std::vector<CheckpointState> checkpoints;
  if (loader->source()) checkpoints = loader->source()->CheckFiles();
  const std::lock_guard lock(mutex_);
  state_.has_last_reload_failed = !status.ok();
  ++(status.ok() ? state_.reload_count : state_.failed_reload_count);
  if (status.ok()) {
    loader_.swap(loader);
    state_.checkpoints = std::move(checkpoints);
  }
  return status;
}

void WeightCatalog::CheckFiles() {
  const std::shared_ptr<NamedBankLoader> loader = GetLoader();
  if (!loader->source()) return;
  std::vector<CheckpointState> checkpoints = loader->source()->CheckFiles();
  const std::lock_guard lock(mutex_);
  if (loader != loader_) return;
  for (const auto& [previous, current] : std::views::zip(state_.checkpoints, checkpoints)) {
    if (previous.status.ok() && !current.status.ok()) spdlog::warn("{}", current.status.message());
  }
  state_.checkpoints = std::move(checkpoints);
}

absl::Status WeightCatalog::PreloadTensors(NamedBankLoader& loader, const std::stop_token& stop) {
  const WeightSource* source = loader.source();
  if (!source) return absl::OkStatus();
  std::vector<std::string> names(std::from_range, std::views::keys(source->layouts()));
  names.append_range(std::views::keys(source->biases()));
  std::erase_if(names, [&](const std::string& name) { return source->IsSliceOfStack(name); });
  int64_t total_bytes = 0;
  for (const std::string& name : names) {
    NC_ASSIGN_OR_RETURN(const BankSpec spec, loader.GetSpec(name));
    NC_RETURN_IF_ERROR(budget_.CheckFits(spec.plane_sizes().total()));
    total_bytes += std::max(spec.GetResidentBytes(backend_), BankStore::kMinBytes);
  }
  if (total_bytes > banks_.capacity_bytes() || std::ssize(names) > banks_.max_count()) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "--preload needs %d bytes of bank memory for %d banks, but the limits are %d bytes and %d "
        "banks; raise --bank-memory or --max-banks, or omit --preload",
        total_bytes, names.size(), banks_.capacity_bytes(), banks_.max_count()));
  }
  for (size_t index = 0; index < names.size();) {
    if (stop.stop_requested()) return absl::CancelledError("the server is stopping");
    const absl::Status status = CatchBadAlloc([&] { return loader.Load(names[index]).status(); });
    if (IsBusy(status)) {
      absl::SleepFor(absl::Milliseconds(50));  // In-flight calls hold the memory.
      continue;
    }
    NC_RETURN_IF_ERROR(status);
    ++index;
  }
  spdlog::info("preloaded {} tensors, {} MiB", names.size(), total_bytes >> 20);
  return absl::OkStatus();
}

}  // namespace narrowcast::server

#include "narrowcast/checkpoint_writer.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/strings/str_format.h"
#include "checkpoint/convert/destination.h"
#include "checkpoint/convert/stage_builder.h"
#include "checkpoint/convert/staging_directory.h"
#include "narrowcast/names.h"
#include "narrowcast/platform/parallel_for.h"
#include "narrowcast/status_macros.h"

namespace narrowcast {
namespace {

using checkpoint::Stage;

// Starts tasks in order, so that files are read and written sequentially. After a failure, starts
// no more tasks and returns the error of the earliest failed task.
absl::Status RunStages(const std::vector<Stage>& stages, int worker_count) {
  using TaskId = std::pair<size_t, int64_t>;  // A stage index and a task index.
  std::mutex mutex;
  std::condition_variable state_changed;
  std::vector<int64_t> finished_counts(stages.size());
  TaskId next, first_failed;
  absl::Status error;

  const auto run_worker = [&](size_t /*index*/, size_t worker) {
    std::unique_lock lock(mutex);
    while (error.ok() && next.first < stages.size()) {
      const Stage& stage = stages[next.first];
      if (next.second == stage.task_count) {
        next = {next.first + 1, 0};
        continue;
      }
      const TaskId current = {next.first, next.second++};
      for (const size_t index : stage.dependencies) {
        const auto is_finished = [&] { return finished_counts[index] == stages[index].task_count; };
        state_changed.wait(lock, [&] { return !error.ok() || is_finished(); });
        if (!is_finished()) return;
      }
      lock.unlock();
      absl::Status status = stage.run(current.second, static_cast<int>(worker));
      lock.lock();
      if (status.ok()) {
        if (++finished_counts[current.first] < stage.task_count) continue;
      } else if (error.ok() || current < first_failed) {
        error = std::move(status);
        first_failed = current;
      }
      state_changed.notify_all();
    }
  };
  ParallelFor(worker_count, run_worker, worker_count);
  return error;
}

}  // namespace

absl::Status CheckpointWriter::CheckOutput(const ConversionPlan& conversion,
                                           const std::filesystem::path& output,
                                           const WriterOptions& options) {
  return checkpoint::CheckDestination(conversion, output, options.replace);
}

absl::StatusOr<CheckpointWriter> CheckpointWriter::Open(const ConversionPlan& conversion,
                                                        const std::filesystem::path& output,
                                                        const WriterOptions& options) {
  if (conversion.shards.empty()) return absl::InvalidArgumentError("the input has no tensors");
  for (const OutputShard& shard : conversion.shards) {
    for (const WeightPlan& plan : shard.weight_plans) {
      if (plan.activations != Activations::kStatic || plan.existing_planes) continue;
      return absl::InvalidArgumentError(
          "--activations needs the input scales in --precomputed; use `narrowcast-torch quantize`");
    }
  }
  NC_ASSIGN_OR_RETURN(auto staging,
                      checkpoint::StagingDirectory::Open(conversion, output, options));
  return CheckpointWriter(conversion, std::move(staging));
}

int CheckpointWriter::finished_shard_count() const {
  int count = 0;
  for (size_t i = 0; i < conversion_->shards.size(); ++i) count += staging_->is_finished(i);
  return count;
}

int64_t CheckpointWriter::remaining_bytes() const {
  int64_t bytes = 0;
  for (size_t i = 0; i < conversion_->shards.size(); ++i) {
    if (staging_->is_finished(i)) continue;
    for (const WeightPlan& plan : conversion_->shards[i].weight_plans) bytes += plan.input_bytes();
  }
  return bytes;
}

absl::Status CheckpointWriter::Write(const Client& client,
                                     const std::function<void(int64_t)>& progress) {
  // Each worker reads, converts and writes a tile, so a few workers overlap the three phases.
  // Additional workers would only use memory and wait for the disk.
  const int worker_count = std::clamp<int>(std::thread::hardware_concurrency() + 2, 4, 6);
  checkpoint::StageBuilder builder(*conversion_, client, worker_count, progress);
  std::vector<Stage> stages;
  for (size_t i = 0; i < conversion_->shards.size(); ++i) {
    if (staging_->is_finished(i)) continue;
    std::vector<size_t> dependencies = {stages.size()};
    stages.push_back({1, [this, i](int64_t, int) { return staging_->StartShard(i); }});
    for (const WeightPlan& plan : conversion_->shards[i].weight_plans) {
      builder.AddWeight(plan, staging_->file(i), dependencies.front(), stages);
      dependencies.push_back(stages.size() - 1);
    }
    stages.push_back(
        {1, [this, i](int64_t, int) { return staging_->FinishShard(i); }, dependencies});
  }
  absl::Status status = RunStages(stages, worker_count);
  for (const auto& [name, count] : builder.infinity_counts()) {
    notes_.push_back(absl::StrFormat("The copied tensor %s has %d infinite value%s.", Quote(name),
                                     count, count == 1 ? "" : "s"));
  }
  if (status.ok()) status = staging_->Commit();
  if (status.ok() || finished_shard_count() == 0) return status;
  return {status.code(),
          absl::StrFormat("%s. %d of %d shards are kept in %s; rerun the command to resume",
                          status.message(), finished_shard_count(), conversion_->shards.size(),
                          Quote(staging_->path().native()))};
}

}  // namespace narrowcast

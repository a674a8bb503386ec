// Builds the stages that convert a weight, with one task for each tile.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "checkpoint/convert/tile_writer.h"
#include "narrowcast/conversion.h"

namespace narrowcast::checkpoint {

struct Stage {
  int64_t task_count;
  // `worker` is the zero-based index of the calling thread.
  std::function<absl::Status(int64_t task, int worker)> run;
  std::vector<size_t> dependencies;  // Earlier stages that must finish before this one starts.
};

// The builder must outlive the execution of the stages that it adds.
class StageBuilder {
 public:
  // `progress` is called from any thread with the number of completed input bytes.
  StageBuilder(const ConversionPlan& conversion, const Client& client, int worker_count,
               std::function<void(int64_t)> progress);

  // Appends the stages of `plan`. The last one writes to `file`, and depends on `open_stage`.
  void AddWeight(const WeightPlan& plan, PartialFile& file, size_t open_stage,
                 std::vector<Stage>& stages);

  // The infinite elements of each copied tensor that has any. Valid after the stages have run.
  const std::map<std::string, int64_t>& infinity_counts() const { return infinity_counts_; }

 private:
  // Scales that span tiles: the global scales if the format has them, and otherwise the block
  // scales. A separate pass computes the maximum over the tiles.
  struct ScaleReduction {
    std::vector<const WeightPlan*> weight_plans;
    std::vector<size_t> stages;
    std::mutex mutex;
    Bytes scales;
  };

  void AddReduction(ScaleReduction& reduction, std::vector<Stage>& stages);
  absl::Status WriteTile(const WeightPlan& plan, const client::Tile& tile, const Bytes* maxima,
                         PartialFile& file, TileWorker& worker);

  const std::function<void(int64_t)> progress_;
  std::vector<TileWorker> workers_;
  std::map<std::string, ScaleReduction> global_scales_;  // By scale group.
  std::deque<ScaleReduction> block_scales_;
  std::mutex mutex_;  // Guards infinity_counts_.
  std::map<std::string, int64_t> infinity_counts_;
};

}  // namespace narrowcast::checkpoint

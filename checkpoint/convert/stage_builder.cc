#include "checkpoint/convert/stage_builder.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "narrowcast/status_macros.h"

namespace narrowcast::checkpoint {
namespace {

using client::StridedRange;
using client::Tile;
using client::Tiling;

// This size amortizes the cost of an RPC. A tile may be twice as large to avoid splitting rows.
constexpr int64_t kTileElements = int64_t{1} << 21;

// A copied tensor is tiled as one row of bytes.
Tiling MakeTiling(const WeightPlan& plan) {
  if (!plan.layout && !plan.dtype) return {{1, 1, plan.output_bytes(), {1, 1}}, 2 * kTileElements};
  if (!plan.merged_experts.empty()) {
    Grid experts = MakeGrid(plan.source->shape);
    experts.matrix_count = std::ssize(plan.merged_experts);
    if (plan.transposes) std::swap(experts.rows, experts.cols);
    return {experts, std::min(kTileElements, experts.rows * experts.cols)};
  }
  Grid grid = MakeGrid(plan.shape);
  grid.block = (plan.layout ? plan.layout : plan.source->layout)->grid().block;
  if (!plan.layout && plan.transposes) std::swap(grid.block.rows, grid.block.cols);
  const int64_t block_row_elements = std::min(grid.block.rows, grid.rows) * grid.cols;
  const int64_t max_elements = std::clamp(block_row_elements, kTileElements, 2 * kTileElements);
  return {grid, max_elements, plan.layout.has_value()};
}

// Scales are non-negative, so their bit patterns have the same order as their values.
void ReduceMax(ByteView bytes, int width, const StridedRange& range, Bytes& plane) {
  for (int64_t i = 0; i < range.bytes(); i += width) {
    uint8_t* maximum =
        &plane[range.offset + i / range.row_bytes * range.stride + i % range.row_bytes];
    uint32_t old_bits = 0, new_bits = 0;
    std::memcpy(&old_bits, maximum, width);
    std::memcpy(&new_bits, &bytes[i], width);
    if (new_bits > old_bits) std::memcpy(maximum, &new_bits, width);
  }
}

bool NeedsGlobalScale(const WeightPlan& plan) {
  return plan.layout && !plan.existing_planes && plan.layout->format().has_global_scale();
}

}  // namespace

StageBuilder::StageBuilder(const ConversionPlan& conversion, const Client& client, int worker_count,
                           std::function<void(int64_t)> progress)
    : progress_(std::move(progress)), workers_(worker_count, TileWorker{client}) {
  for (const OutputShard& shard : conversion.shards) {
    for (const WeightPlan& plan : shard.weight_plans) {
      if (NeedsGlobalScale(plan)) {
        global_scales_[plan.scale_group].weight_plans.push_back(&plan);
      }
    }
  }
}

void StageBuilder::AddReduction(ScaleReduction& reduction, std::vector<Stage>& stages) {
  const Layout& layout = *reduction.weight_plans.front()->layout;
  const bool global = layout.format().has_global_scale();
  reduction.scales.resize(global ? layout.global_scale_bytes() : layout.scale_bytes());
  for (const WeightPlan* plan : reduction.weight_plans) {
    const Tiling tiling = MakeTiling(*plan);
    const auto run = [=, this, &reduction](int64_t task, int worker) -> absl::Status {
      const Format& format = plan->layout->format();
      const Tile tile = tiling[task];
      // A global scale does not depend on the rule, so this pass uses the fastest rule.
      const QuantizeOptions options{.rule = global ? std::nullopt : plan->rule,
                                    .scales_only = true};
      NC_ASSIGN_OR_RETURN(const auto planes, QuantizeTile(*plan, tile, options, workers_[worker]));
      const std::lock_guard lock(reduction.mutex);
      const auto range = global ? tile.GetGlobalScaleRange(format) : tile.GetScaleRange(format);
      const int width = global ? sizeof(float) : GetDtypeInfo(format.scale).bytes;
      ReduceMax(global ? planes.global_scale : planes.scales, width, range, reduction.scales);
      return absl::OkStatus();
    };
    reduction.stages.push_back(stages.size());
    stages.push_back({tiling.size(), run});
  }
}

absl::Status StageBuilder::WriteTile(const WeightPlan& plan, const Tile& tile, const Bytes* maxima,
                                     PartialFile& file, TileWorker& worker) {
  if (plan.existing_planes) return WriteExistingPlanes(plan, tile, file, worker);
  if (plan.layout) return WriteQuantized(plan, tile, maxima, file, worker);
  const auto write = plan.dtype ? WriteDense : WriteCopy;
  NC_ASSIGN_OR_RETURN(const int64_t infinity_count, write(plan, tile, file, worker));
  const std::lock_guard lock(mutex_);
  if (infinity_count > 0) infinity_counts_[plan.name] += infinity_count;
  return absl::OkStatus();
}

void StageBuilder::AddWeight(const WeightPlan& plan, PartialFile& file, size_t open_stage,
                             std::vector<Stage>& stages) {
  const Tiling tiling = MakeTiling(plan);
  ScaleReduction* reduction = nullptr;
  if (NeedsGlobalScale(plan)) {
    reduction = &global_scales_.at(plan.scale_group);
  } else if (plan.layout && !plan.existing_planes && tiling.splits_blocks()) {
    reduction = &block_scales_.emplace_back();
    reduction->weight_plans = {&plan};
  }
  if (reduction != nullptr && reduction->stages.empty()) AddReduction(*reduction, stages);
  std::vector<size_t> dependencies = reduction ? reduction->stages : std::vector<size_t>();
  dependencies.push_back(open_stage);
  const Bytes* maxima = reduction ? &reduction->scales : nullptr;
  const auto run = [=, this, &plan, &file](int64_t task, int worker) {
    const Tile tile = tiling[task];
    NC_RETURN_IF_ERROR(WriteTile(plan, tile, maxima, file, workers_[worker]));
    progress_(std::llround(1.0 * plan.input_bytes() * tile.grid.element_count() /
                           tile.full_grid.element_count()));
    return absl::OkStatus();
  };
  stages.push_back({plan.output_bytes() == 0 ? 0 : tiling.size(), run, std::move(dependencies)});
}

}  // namespace narrowcast::checkpoint

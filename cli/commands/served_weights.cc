#include "cli/commands/served_weights.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "cli/commands/file_monitor.h"
#include "narrowcast/checkpoint.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::cli {
namespace {

class CheckpointWeights final : public WeightSource {
 public:
  absl::Status AddCheckpoint(const WeightsArgument& argument) {
    if (!std::ranges::all_of(argument.prefix, absl::ascii_isgraph) ||
        argument.prefix.contains(',')) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "the PREFIX of --weights must be printable ASCII without spaces or commas, got %s",
          Quote(argument.prefix)));
    }
    NC_ASSIGN_OR_RETURN(Checkpoint opened, Checkpoint::Open(argument.path));
    // A Weight stays valid when its Checkpoint is moved.
    const Checkpoint& checkpoint =
        checkpoints_.emplace_back(std::move(opened), argument.prefix).files;
    for (const auto& shard : checkpoint.shards()) monitors_.try_emplace(shard->path, shard->path);
    const size_t previous_layout_count = layouts_.size();
    const size_t previous_name_count = parts_.size();
    for (const Weight& weight : checkpoint.weights()) {
      NC_RETURN_IF_ERROR(AddEntry(argument.prefix + weight.name, weight.shape, {&weight}));
    }
    for (const ExpertStack& stack : FindExpertStacks(checkpoint)) {
      Shape shape = stack.experts.front()->shape;
      shape.insert(shape.begin(), std::ssize(stack.experts));
      NC_RETURN_IF_ERROR(AddEntry(argument.prefix + stack.name, shape, stack.experts));
      for (const Weight* expert : stack.experts)
        slice_names_.insert(argument.prefix + expert->name);
    }
    if (layouts_.size() == previous_layout_count) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "%s has no quantized matrix to serve; convert it first, with `narrowcast quantize`",
          Quote(argument.path.string())));
    }
    checkpoints_.back().tensor_count = static_cast<int64_t>(parts_.size() - previous_name_count);
    spdlog::info("opened {} tensors of {}", checkpoints_.back().tensor_count,
                 Quote(argument.path.string()));
    return absl::OkStatus();
  }

  const Layouts& layouts() const override { return layouts_; }
  const Biases& biases() const override { return biases_; }
  bool IsSliceOfStack(const std::string& name) const override {
    return slice_names_.contains(name);
  }

  absl::Status Read(const std::string& name, const MutablePlanes& planes) const override {
    MutablePlanes next = planes;
    for (const Weight* weight : parts_.at(name)) {
      if (const absl::Status status = ReadWeight(*weight, next); !status.ok()) {
        spdlog::error("cannot read {}: {}", Quote(weight->name), status.message());
        return status;
      }
      next.codes += weight->data.bytes;
      if (!weight->layout) continue;
      next.scales += weight->layout->scale_bytes();
      next.global_scales += weight->layout->global_scale_bytes();
    }
    return absl::OkStatus();
  }

  std::vector<CheckpointState> CheckFiles() const override {
    std::vector<CheckpointState> states;
    for (const ServedCheckpoint& checkpoint : checkpoints_) {
      CheckpointState& state = states.emplace_back(checkpoint.prefix, checkpoint.tensor_count);
      for (const auto& shard : checkpoint.files.shards()) {
        state.status.Update(monitors_.at(shard->path).CheckUnchanged());
      }
    }
    return states;
  }

 private:
  struct ServedCheckpoint {
    Checkpoint files;
    std::string prefix;
    int64_t tensor_count = 0;
  };

  absl::Status AddEntry(const std::string& name, const Shape& shape,
                        std::vector<const Weight*> parts) {
    const Weight& first = *parts.front();
    if (first.layout) {
      absl::StatusOr<Layout> layout =
          Layout::Create(first.layout->format().name, shape, first.layout->grid().block);
      const absl::Status status = layout.ok() ? layout->CheckBank() : layout.status();
      if (!status.ok()) {
        spdlog::warn("{} is not served: {}", Quote(name), status.message());
        return absl::OkStatus();
      }
      layouts_.emplace(name, *std::move(layout));
    } else if (name.ends_with("bias") && first.dense_dtype() && first.element_count() > 0 &&
               (shape.size() == 1 || shape.size() == 2)) {
      NC_ASSIGN_OR_RETURN(TensorSpec bias, TensorSpec::Create(*first.dense_dtype(), shape, name));
      biases_.emplace(name, std::move(bias));
    } else {
      return absl::OkStatus();
    }
    if (parts_.emplace(name, std::move(parts)).second) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrFormat(
        "two checkpoints have a tensor named %s; give each a prefix, as in --weights a/=PATH",
        Quote(name)));
  }

  // The files are checked after the read, so that a concurrent change is detected too.
  absl::Status ReadWeight(const Weight& weight, const MutablePlanes& planes) const {
    absl::Status status =
        weight.layout ? ReadPlanes(weight, planes)
                      : weight.data.Read(0, absl::MakeSpan(planes.codes, weight.data.bytes));
    for (const FileRange* range : {&weight.data, &weight.scales, &weight.global_scale}) {
      if (range->file) NC_RETURN_IF_ERROR(monitors_.at(range->file->path).CheckUnchanged());
    }
    return status;
  }

  std::vector<ServedCheckpoint> checkpoints_;
  mutable std::map<std::filesystem::path, FileMonitor> monitors_;
  Layouts layouts_;
  Biases biases_;
  std::map<std::string, std::vector<const Weight*>> parts_;  // The stored tensors of each name.
  std::set<std::string> slice_names_;
};

}  // namespace

WeightsArgument ParseWeightsArgument(const std::string& text) {
  const size_t separator_index = text.find('=');
  std::error_code ignored_error;
  if (separator_index == std::string::npos || std::filesystem::exists(text, ignored_error)) {
    return {.path = text};
  }
  return {text.substr(0, separator_index), text.substr(separator_index + 1)};
}

absl::StatusOr<std::shared_ptr<const WeightSource>> OpenWeights(
    const std::vector<WeightsArgument>& arguments) {
  auto weights = std::make_shared<CheckpointWeights>();
  for (const WeightsArgument& argument : arguments) {
    NC_RETURN_IF_ERROR(weights->AddCheckpoint(argument));
  }
  return weights;
}

}  // namespace narrowcast::cli

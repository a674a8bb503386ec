#include "narrowcast/checkpoint.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "checkpoint/conventions.h"
#include "checkpoint/json_files.h"
#include "checkpoint/safetensors/file.h"
#include "checkpoint/shard_selection.h"
#include "checkpoint/tensor_name.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"

namespace narrowcast {
namespace checkpoint {
namespace {

template <typename Result>
absl::StatusOr<Result> ReadJson(const fs::path& directory, const std::string& name,
                                absl::StatusOr<Result> (*parse)(std::string_view)) {
  NC_ASSIGN_OR_RETURN(const FileRange file, GetFileRange(directory, name));
  absl::StatusOr<Result> result = MakeError("it exceeds the limit of %d bytes", kMaxJsonBytes);
  if (file.bytes <= kMaxJsonBytes) {
    std::string text(file.bytes, '\0');
    NC_RETURN_IF_ERROR(file.Read(0, {reinterpret_cast<uint8_t*>(text.data()), text.size()}));
    result = parse(text);
  }
  if (result.ok()) return result;
  return MakeError("cannot use %s: %s", Quote(file.file->path.native()), result.status().message());
}

absl::Status CheckVersion(const InputFile& shard) {
  const auto found = shard.metadata.find(kVersionKey);
  if (found == shard.metadata.end() || found->second == absl::StrCat(kVersion)) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(absl::StrFormat(
      "%s has %s %s, but this narrowcast reads only version %d; use a newer narrowcast",
      Quote(shard.path.native()), kVersionKey, Quote(found->second), kVersion));
}

// The tensors that are in a shard other than the one that the index names.
using MisplacedTensors = std::multimap<std::string, FileRange>;

absl::StatusOr<std::shared_ptr<const InputFile>> AddShard(const fs::path& directory,
                                                          const std::string& name,
                                                          const WeightMap& weight_map,
                                                          TensorMap& tensors,
                                                          MisplacedTensors& misplaced) {
  // The timestamps are read first, so that a modification during the header read is detected.
  NC_ASSIGN_OR_RETURN(const FileRange range, GetFileRange(directory, name));
  NC_ASSIGN_OR_RETURN(const SafetensorsFile file, SafetensorsFile::Open(directory / name));
  auto shard = std::make_shared<InputFile>(*range.file);
  shard->metadata = file.metadata();
  NC_RETURN_IF_ERROR(CheckVersion(*shard));
  for (const StoredTensor& tensor : file.tensors()) {
    const FileRange stored{tensor.name, tensor.dtype,  tensor.shape,
                           shard,       tensor.offset, std::ssize(tensor.data)};
    const auto indexed = weight_map.find(tensor.name);
    if (indexed != weight_map.end() && indexed->second != name) {
      misplaced.emplace(tensor.name, stored);
    } else if (const auto [entry, inserted] = tensors.try_emplace(tensor.name, stored); !inserted) {
      return MakeError("the tensor %s is in both %s and %s; remove the duplicate",
                       Quote(tensor.name), Quote(entry->second.file->name), Quote(name));
    }
  }
  return shard;
}

// Rejects common mistakes: a Hugging Face model id, or the path of a JSON file.
absl::Status CheckPath(const fs::path& path) {
  std::error_code ignored;
  const fs::file_type type = fs::status(path, ignored).type();
  if (type == fs::file_type::not_found) {
    return absl::NotFoundError(Quote(path.native()) +
                               " does not exist; specify a local path, as from `hf download`");
  }
  if (type == fs::file_type::directory || path.extension() != ".json") return absl::OkStatus();
  return MakeError("%s contains no weights; specify its parent directory", Quote(path.native()));
}

// ModelOpt stores "self_attn.k_proj.k_scale", compressed-tensors "self_attn.k_scale", and Mistral
// "attention.k_fake_quantizer.qscale_act".
bool IsCacheScale(const Weight& weight) {
  // narrowcast adds no cache scales, so such a tensor in its output was copied from its input.
  if (weight.data.file->metadata.contains(kVersionKey)) return false;
  if (weight.name.ends_with("_fake_quantizer.qscale_act")) return true;
  const TensorName name(weight.name);
  if (name.is_weight || name.parts.size() < 2) return false;
  if (IsOneOf(name.parts[name.parts.size() - 2], {"q_proj", "k_proj", "v_proj"})) {
    return IsOneOf(name.leaf(), {"q_scale", "k_scale", "v_scale", "k_bias", "v_bias"});
  }
  // A model may have a learned vector of the same name.
  return IsOneOf(name.leaf(), {"q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale"}) &&
         weight.element_count() == 1;
}

// Returns the number of erased tensors. A dense checkpoint keeps all of its tensors.
size_t EraseCacheScales(std::vector<Weight>& weights) {
  const auto is_quantized = [](const Weight& weight) { return weight.layout.has_value(); };
  return std::ranges::any_of(weights, is_quantized) ? std::erase_if(weights, IsCacheScale) : 0;
}

bool HaveSameLayout(const Weight& lhs, const Weight& rhs) {
  if (lhs.shape != rhs.shape || lhs.layout.has_value() != rhs.layout.has_value()) return false;
  if (!lhs.layout) return lhs.data.dtype == rhs.data.dtype;
  return &lhs.layout->format() == &rhs.layout->format() &&
         lhs.layout->grid().block == rhs.layout->grid().block;
}

}  // namespace
}  // namespace checkpoint

absl::StatusOr<Checkpoint> Checkpoint::OpenLenient(const std::filesystem::path& path) {
  using namespace checkpoint;  // NOLINT(google-build-using-namespace)
  NC_RETURN_IF_ERROR(CheckPath(path));
  auto state = std::make_shared<State>();
  std::error_code ignored;
  state->path = path;
  state->is_directory = fs::is_directory(path, ignored);
  FileNames shards = {path.filename()};
  WeightMap weight_map;
  if (state->is_directory) {
    NC_ASSIGN_OR_RETURN(const FileNames names, ListVisibleFiles(path));
    NC_ASSIGN_OR_RETURN(state->index_name, SelectIndex(path, names));
    if (state->index_name.empty()) {
      NC_ASSIGN_OR_RETURN(shards, FindUnindexedShards(path, names));
    } else {
      NC_ASSIGN_OR_RETURN(weight_map, ReadJson(path, state->index_name, ParseIndex));
      shards = std::views::values(weight_map) | std::ranges::to<FileNames>();
    }
    if (names.contains(kConfigName)) {
      NC_ASSIGN_OR_RETURN(state->config, ReadJson(path, kConfigName, ParseConfig));
    }
  }
  const fs::path directory = state->is_directory ? path : path.parent_path();
  TensorMap tensors;
  MisplacedTensors misplaced;
  for (const std::string& name : shards) {
    NC_ASSIGN_OR_RETURN(state->shards.emplace_back(),
                        AddShard(directory, name, weight_map, tensors, misplaced));
  }
  if (weight_map.empty()) NC_RETURN_IF_ERROR(CheckSingleCopy(directory, tensors));
  for (const auto& [tensor, shard] : weight_map) {
    if (tensors.contains(tensor)) continue;
    if (misplaced.count(tensor) != 1) {
      return MakeError(
          "%s maps the tensor %s to %s, which does not contain it; download the index and the "
          "shards from the same revision",
          Quote((path / state->index_name).native()), Quote(tensor), Quote(shard));
    }
    tensors.insert(misplaced.extract(tensor));
  }
  if (!misplaced.empty()) {
    const FileRange& first = misplaced.begin()->second;
    state->notes.push_back(absl::StrFormat(
        "Duplicate tensors that the index does not name are dropped (%d, such as %s in %s).",
        misplaced.size(), Quote(first.name), Quote(first.file->name)));
  }
  const std::optional<Block> block = state->config ? state->config->block : std::nullopt;
  state->weights = GroupWeights(std::move(tensors), block);
  if (const size_t count = EraseCacheScales(state->weights); count > 0) {
    state->notes.push_back(absl::StrFormat(
        "The input's key-value cache scales are dropped (%d), because the output's config does not "
        "declare them.",
        count));
  }
  Checkpoint result;
  result.state_ = std::move(state);
  return result;
}

absl::StatusOr<Checkpoint> Checkpoint::Open(const std::filesystem::path& path) {
  NC_ASSIGN_OR_RETURN(Checkpoint result, OpenLenient(path));
  NC_RETURN_IF_ERROR(result.CheckWeights());
  return result;
}

absl::Status Checkpoint::CheckWeights() const {
  if (config() && !config()->error_message.empty()) {
    return checkpoint::MakeError(
        "%s uses an unsupported quantization: %s; use the model's dense weights",
        Quote(path().native()), config()->error_message);
  }
  for (const Weight& weight : weights()) {
    if (weight.error_message.empty()) continue;
    return checkpoint::MakeError("the tensor %s in %s %s", Quote(weight.data.name),
                                 Quote(weight.data.file->path.native()), weight.error_message);
  }
  return absl::OkStatus();
}

const Weight* Checkpoint::Find(std::string_view name) const {
  const auto found = std::ranges::lower_bound(weights(), name, {}, &Weight::name);
  return found != weights().end() && found->name == name ? &*found : nullptr;
}

std::vector<ExpertStack> FindExpertStacks(const Checkpoint& checkpoint) {
  std::map<std::string, std::map<std::string_view, const Weight*>> experts_by_stack;
  for (const Weight& weight : checkpoint.weights()) {
    checkpoint::TensorName name(weight.name);
    const size_t expected_rank = name.leaf() == "bias" ? 1 : 2;
    if (!name.is_single_expert() || weight.shape.size() != expected_rank) continue;
    const std::string_view expert_index = name.parts[*name.experts_index() + 1];
    name.parts.erase(name.parts.begin() + *name.experts_index() + 1);
    experts_by_stack[name.module() + (name.is_weight ? ".weight" : "")][expert_index] = &weight;
  }
  std::vector<ExpertStack> stacks;
  for (const auto& [name, experts] : experts_by_stack) {
    ExpertStack stack{name};
    const Weight& first = *experts.begin()->second;
    for (size_t i = 0; i < experts.size(); ++i) {
      const auto found = experts.find(absl::StrCat(i));
      if (found == experts.end() || !checkpoint::HaveSameLayout(*found->second, first)) break;
      stack.experts.push_back(found->second);
    }
    if (stack.experts.size() == experts.size() && checkpoint.Find(name) == nullptr) {
      stacks.push_back(std::move(stack));
    }
  }
  return stacks;
}

absl::Status ReplaceFile(const std::filesystem::path& path, absl::Span<const uint8_t> bytes) {
  return checkpoint::WriteFileAtomically(path, {bytes});
}

}  // namespace narrowcast

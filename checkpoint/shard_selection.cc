#include "checkpoint/shard_selection.h"

#include <map>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "checkpoint/json_files.h"
#include "checkpoint/safetensors/file.h"
#include "checkpoint/tensor_name.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::checkpoint {
namespace {

constexpr char kSingleFile[] = "model.safetensors";

FileNames FilterBySuffix(FileNames names, std::string_view suffix) {
  std::erase_if(names, [&](const std::string& name) { return !name.ends_with(suffix); });
  return names;
}

absl::Status MakeTwoCopiesError(const fs::path& directory, std::string_view first,
                                std::string_view second) {
  return MakeError(
      "%s has no index, and %s and %s are from two copies of a model; move one copy to another "
      "directory",
      Quote(directory.native()), Quote(first), Quote(second));
}

// Files whose names say that together they hold a whole model.
struct ShardSeries {
  FileNames shards;
  size_t expected_count = 1;
};

// Finds series such as "model-00001-of-00003.safetensors", and Mistral's consolidated file.
std::map<std::string, ShardSeries> FindShardSeries(const FileNames& shards) {
  std::map<std::string, ShardSeries> series;  // By the name without the shard's number.
  for (const std::string& name : shards) {
    const size_t separator = name.rfind("-of-"), start = separator + 4;
    size_t shard_count = 0;
    if (separator != name.npos &&
        absl::SimpleAtoi(name.substr(start, name.rfind('.') - start), &shard_count)) {
      const size_t prefix_length = name.find_last_not_of("0123456789", separator - 1) + 1;
      ShardSeries& entry = series[name.substr(0, prefix_length) + name.substr(separator)];
      entry.shards.insert(name);
      entry.expected_count = shard_count;
    } else if (name == "consolidated.safetensors") {
      series[name].shards = {name};
    }
  }
  return series;
}

// Mistral publishes a "consolidated" copy beside the shards that config.json describes.
absl::Status SelectOneCopy(const fs::path& directory, FileNames& shards) {
  std::vector<ShardSeries> copies, consolidated_copies;
  for (auto& [name, series] : FindShardSeries(shards)) {
    (name.starts_with("consolidated") ? consolidated_copies : copies).push_back(std::move(series));
  }
  if (copies.empty()) copies = std::exchange(consolidated_copies, {});
  for (const ShardSeries& series : consolidated_copies) {
    for (const std::string& name : series.shards) shards.erase(name);
  }
  if (copies.size() > 1) {
    return MakeTwoCopiesError(directory, *copies[0].shards.begin(), *copies[1].shards.begin());
  }
  // Without an index, only the names reveal a missing shard.
  if (copies.empty() || copies[0].shards.size() >= copies[0].expected_count) {
    return absl::OkStatus();
  }
  return MakeError("%s has only %d of its %d shards; download the others",
                   Quote(directory.native()), copies[0].shards.size(), copies[0].expected_count);
}

}  // namespace

absl::StatusOr<FileNames> ListVisibleFiles(const fs::path& directory) {
  std::error_code error;
  FileNames names;
  for (const fs::path& path : ListDirectory(directory, error)) {
    // macOS creates a "._NAME" file for each file that it copies.
    if (std::string name = path.filename(); !name.starts_with('.')) names.insert(name);
  }
  if (error) return MakeFileError("list", directory, error.value());
  return names;
}

absl::StatusOr<std::string> SelectIndex(const fs::path& directory, const FileNames& names) {
  if (names.contains(kSingleFile)) return "";
  if (names.contains(kIndexName)) return kIndexName;
  const FileNames indexes = FilterBySuffix(names, ".safetensors.index.json");
  if (indexes.size() <= 1) return indexes.empty() ? "" : *indexes.begin();
  return MakeError("%s has %d shard indexes; rename the one to use to %s",
                   Quote(directory.native()), indexes.size(), kIndexName);
}

absl::StatusOr<FileNames> FindUnindexedShards(const fs::path& directory, const FileNames& names) {
  if (names.contains(kSingleFile)) return FileNames{kSingleFile};
  FileNames shards = FilterBySuffix(names, ".safetensors");
  NC_RETURN_IF_ERROR(SelectOneCopy(directory, shards));
  if (!shards.empty()) return shards;
  for (const char* suffix : {".bin", ".pt", ".pth", ".ckpt"}) {
    if (const FileNames pickles = FilterBySuffix(names, suffix); !pickles.empty()) {
      return MakeError(
          "%s has no .safetensors file, and a PyTorch pickle such as %s is never read; save the "
          "model as safetensors",
          Quote(directory.native()), Quote(*pickles.begin()));
    }
  }
  return MakeError("%s has no .safetensors file; specify the model directory%s",
                   Quote(directory.native()), names.contains("snapshots") ? " in snapshots/" : "");
}

absl::Status CheckSingleCopy(const fs::path& directory, const TensorMap& tensors) {
  const FileRange* first = nullptr;
  for (const auto& [name, tensor] : tensors) {
    const TensorName parsed(name);
    // An encoder and a decoder, or two towers, can each have one. Their names are longer.
    if (!parsed.is_weight || parsed.parts.size() > 2 ||
        !IsOneOf(parsed.leaf(), {"embed_tokens", "tok_embeddings", "wte"}) ||
        (parsed.parts.size() == 2 && !IsOneOf(parsed.parts[0], {"model", "transformer"}))) {
      continue;
    }
    if (first == nullptr) first = &tensor;
    if (first->file != tensor.file && first->shape == tensor.shape) {
      return MakeTwoCopiesError(directory, first->file->name, tensor.file->name);
    }
  }
  return absl::OkStatus();
}

}  // namespace narrowcast::checkpoint

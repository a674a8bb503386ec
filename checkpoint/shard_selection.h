// Selects the files of a model directory that hold one copy of its weights.
#pragma once

#include <filesystem>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "checkpoint/conventions.h"

namespace narrowcast::checkpoint {

using FileNames = std::set<std::string>;

absl::StatusOr<FileNames> ListVisibleFiles(const std::filesystem::path& directory);

// Returns "" if no index applies. As in transformers, model.safetensors takes precedence.
absl::StatusOr<std::string> SelectIndex(const std::filesystem::path& directory,
                                        const FileNames& names);

// Fails with INVALID_ARGUMENT if a shard is missing, or if the names do not identify one copy.
absl::StatusOr<FileNames> FindUnindexedShards(const std::filesystem::path& directory,
                                              const FileNames& names);

// Fails with INVALID_ARGUMENT if two unindexed shards each hold the model's token embedding, as
// copies with different tensor names do.
absl::Status CheckSingleCopy(const std::filesystem::path& directory, const TensorMap& tensors);

}  // namespace narrowcast::checkpoint

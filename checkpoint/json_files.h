// Reads and writes the JSON files of a model directory: config.json and the shard index.
#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "narrowcast/checkpoint.h"

namespace narrowcast::checkpoint {

inline constexpr char kConfigName[] = "config.json";
inline constexpr char kIndexName[] = "model.safetensors.index.json";
inline constexpr int64_t kMaxJsonBytes = int64_t{64} << 20;

// Maps each tensor name to the file name of its shard.
using WeightMap = std::map<std::string, std::string>;

// Both parsers accept UTF-8 or UTF-16, with or without a byte order mark, and Python's NaN and
// Infinity. They fail with INVALID_ARGUMENT, and the caller adds the file name.
absl::StatusOr<ModelConfig> ParseConfig(std::string_view bytes);
// Each returned shard is the normalized path of a .safetensors file inside the directory.
absl::StatusOr<WeightMap> ParseIndex(std::string_view bytes);

std::string FormatIndex(const WeightMap& shards, int64_t data_bytes);

// The fields of config.json that only the planner uses.
struct ModelStructure {
  std::vector<std::string> model_types;  // Of the model, and of its language model.
  int64_t layer_count = 0;               // Each count is 0 if the config omits it.
  int64_t prediction_layer_count = 0;    // Multi-token prediction layers after `layer_count`.
};
ModelStructure GetModelStructure(const Checkpoint& checkpoint);

// Serializes `config` without its quantization, and with the members of any `additions`.
std::string FormatConfig(const ModelConfig& config, const nlohmann::json* additions);

}  // namespace narrowcast::checkpoint

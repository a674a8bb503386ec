#include "checkpoint/json_files.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "checkpoint/json_text.h"
#include "checkpoint/safetensors/file.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::checkpoint {
namespace {

// The keys under which a multimodal model stores the settings of its language model.
constexpr std::array kNestedConfigs = {"text_config", "llm_config", "language_config"};
constexpr std::array kQuantizationKeys = {"quantization_config", "compression_config"};

// Returns a JSON null if `key` is absent.
const Json& GetMember(const Json& json, const char* key) {
  static const Json kNull;
  const auto found = json.find(key);
  return found == json.end() ? kNull : *found;
}

// Returns the value in the nested config of the language model, or else the top-level value.
const Json& GetSetting(const Json& config, const char* key) {
  for (const char* nested : kNestedConfigs) {
    const Json& value = GetMember(GetMember(config, nested), key);
    if (!value.is_null()) return value;
  }
  return GetMember(config, key);
}

std::string GetString(const Json& json) { return json.is_string() ? json.get<std::string>() : ""; }

// Returns 0 unless `json` is an unsigned integer of at most kMaxBlockDimension.
int64_t GetCount(const Json& json) {
  return json.is_number_unsigned() && json <= kMaxBlockDimension ? json.get<int64_t>() : 0;
}

void ReadBlock(const Json& sizes, ModelConfig& config) {
  if (sizes.is_null()) return;
  if (sizes.is_array() && sizes.size() == 2 && GetCount(sizes[0]) > 0 && GetCount(sizes[1]) > 0) {
    config.block = Block{GetCount(sizes[0]), GetCount(sizes[1])};
  } else {
    config.error_message = "its block size is not two positive integers";
  }
}

void ReadQuantization(const Json& quantization, ModelConfig& config) {
  ReadBlock(GetMember(quantization, "weight_block_size"), config);
  for (const Json& group : GetMember(quantization, "config_groups")) {
    ReadBlock(GetMember(GetMember(group, "weights"), "block_structure"), config);
  }
  const std::string method =
      absl::AsciiStrToLower(GetString(GetMember(quantization, "quant_method")));
  const std::string sparsity =
      GetString(GetMember(GetMember(quantization, "sparsity_config"), "format"));
  constexpr std::array kMethods = {"", "fp8", "fbgemm_fp8", "mxfp8", "mxfp4", "compressed-tensors"};
  if (!std::ranges::contains(kMethods, method) && !method.starts_with("modelopt") &&
      !method.starts_with("hif")) {
    config.error_message = absl::StrCat("its quant_method is ", Quote(method));
  } else if (!GetMember(quantization, "transform_config").empty()) {
    config.error_message = "its weights are rotated by a transform_config";
  } else if (!sparsity.empty() && sparsity != "dense") {
    config.error_message = absl::StrCat("its weights are sparse, in the format ", Quote(sparsity));
  }
}

}  // namespace

absl::StatusOr<ModelConfig> ParseConfig(std::string_view bytes) {
  NC_ASSIGN_OR_RETURN(const Json json, ParseJsonObject(bytes));
  ModelConfig config{.text = FormatJson(json),
                     .model_type = GetString(GetMember(json, "model_type")),
                     .attention_head_count = GetCount(GetSetting(json, "num_attention_heads")),
                     .key_value_head_count = GetCount(GetSetting(json, "num_key_value_heads"))};
  for (const char* key : {"torch_dtype", "dtype"}) {
    const std::string dtype = GetString(GetSetting(json, key));
    if (dtype == "float32") config.dtype = Dtype::kF32;
    if (dtype == "bfloat16") config.dtype = Dtype::kBf16;
    if (dtype == "float16") config.dtype = Dtype::kF16;
  }
  for (const char* key : kQuantizationKeys) {
    ReadQuantization(GetMember(json, key).is_null() ? GetSetting(json, key) : GetMember(json, key),
                     config);
  }
  return config;
}

ModelStructure GetModelStructure(const Checkpoint& checkpoint) {
  if (!checkpoint.config()) return {.model_types = {""}};
  const Json json = ParseJsonObject(checkpoint.config()->text).value();
  return {{checkpoint.config()->model_type, GetString(GetSetting(json, "model_type"))},
          GetCount(GetSetting(json, "num_hidden_layers")),
          GetCount(GetSetting(json, "num_nextn_predict_layers"))};
}

absl::StatusOr<WeightMap> ParseIndex(std::string_view bytes) {
  NC_ASSIGN_OR_RETURN(const Json json, ParseJsonObject(bytes));
  const Json& entries = GetMember(json, "weight_map");
  if (!entries.is_object() || entries.empty()) return MakeError("it has no weight_map");
  WeightMap shards;
  for (const auto& [tensor, value] : entries.items()) {
    const std::string name = GetString(value);
    const std::filesystem::path path(name);
    if (path.is_absolute() || std::ranges::contains(path, "..")) {
      return MakeError("the shard %s may be outside the directory", Quote(name));
    }
    if (!name.ends_with(".safetensors") || name.contains('\0')) {
      return MakeError("the shard of %s is %s, which is not a .safetensors file", Quote(tensor),
                       Quote(name));
    }
    shards[tensor] = path.lexically_normal();
  }
  return shards;
}

std::string FormatIndex(const WeightMap& shards, int64_t data_bytes) {
  return FormatJson({{"metadata", {{"total_size", data_bytes}}}, {"weight_map", shards}});
}

std::string FormatConfig(const ModelConfig& config, const Json* additions) {
  Json json = ParseJsonObject(config.text).value();
  const auto erase_quantization = [](Json& settings) {
    if (!settings.is_object()) return;
    for (const char* key : kQuantizationKeys) settings.erase(key);
    settings.erase("expert_dtype");  // DeepSeek-V4 stores this outside quantization_config.
  };
  erase_quantization(json);
  for (const char* nested : kNestedConfigs) {
    if (json.contains(nested)) erase_quantization(json[nested]);
  }
  if (additions != nullptr) json.update(*additions);
  return FormatJson(json);
}

}  // namespace narrowcast::checkpoint

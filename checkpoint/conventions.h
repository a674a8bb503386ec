// The conventions by which checkpoints store a quantized weight as several tensors.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "narrowcast/checkpoint.h"

namespace narrowcast::checkpoint {

// The metadata that narrowcast writes to each shard.
inline constexpr int kVersion = 1;
inline constexpr char kVersionKey[] = "narrowcast.version";
inline constexpr char kFormatKey[] = "narrowcast.format";
inline constexpr char kBlockKey[] = "narrowcast.block";
inline constexpr char kRuleKey[] = "narrowcast.rule";

// Scale 0 is 2^-127, which is subnormal in f32.
constexpr uint32_t ConvertE8m0ToF32Bits(uint8_t scale) {
  return scale == 0 ? uint32_t{1} << 22 : uint32_t{scale} << 23;
}

using TensorMap = std::map<std::string, FileRange>;  // By tensor name.

inline constexpr std::string_view kFp8ScaleDtypes = "F32 BF16 F16 F8_E8M0 U8";
inline constexpr std::string_view kE8m0Dtypes = "U8 F8_E8M0";

struct Convention {
  std::string_view name;
  // Suffixes that are appended to a common stem. The stem plus `dense` is the weight's name.
  std::string_view dense, codes, scales, global_scale;
  // Space-separated lists of accepted dtypes. The first of each list is used for writing.
  std::string_view code_dtypes, scale_dtypes;
  // Empty for FP8, whose format depends on its scales.
  std::string_view format;
  bool stores_reciprocal = false;  // The file holds 1 / global scale.
  bool splits_blocks = false;      // The codes are `[..., blocks, 16]`.
  bool transposed = false;
  bool mixes_blocks = false;   // A weight's block may differ from the one in the config.
  bool shares_scales = false;  // One scalar may be the scale of every matrix of a stack.
  PlaneEncoding encoding = PlaneEncoding::kNative;
};

// Return the conventions that narrowcast writes: for `format` by default or under a
// compressed-tensors config, and for gpt-oss's experts.
const Convention& GetConvention(const Format& format);
const Convention& GetCompressedTensorsConvention(const Format& format);
const Convention& GetGptOssConvention();

// The tensor of a module that holds the reciprocal global scale of its NVFP4 activations.
inline constexpr char kInputScaleName[] = "input_global_scale";

// Returns the kInputScaleName of `weight`, or null if it has none that is one F32.
const FileRange* FindInputScale(const Weight& weight);

// Returns the tensors that store a weight: codes, scales and an optional global scale.
std::vector<SafetensorsPlan::Entry> ListStoredTensors(const Convention& convention,
                                                      const std::string& name,
                                                      const Layout& layout);

// Groups `tensors` into weights, sorted by name. `config_block` is the block in config.json.
std::vector<Weight> GroupWeights(TensorMap tensors, std::optional<Block> config_block);

// Fills `output` with rows of `row_bytes` codes, from byte `start` of the layout's code plane. For
// PlaneEncoding::kInt4, `start` and `row_bytes` must be even.
absl::Status ReadCodes(const Weight& weight, int64_t start, int64_t row_bytes,
                       absl::Span<uint8_t> output);

// Reads `rows` x `cols` scales from scale index `start`, converted to the format's scale dtype.
absl::Status ReadScales(const Weight& weight, int64_t start, int64_t rows, int64_t cols,
                        uint8_t* output);

// Reads `count` global scales from matrix `start`, without inverting stored reciprocals.
absl::StatusOr<std::vector<float>> ReadStoredGlobalScales(const Weight& weight, int64_t start,
                                                          int64_t count);

}  // namespace narrowcast::checkpoint

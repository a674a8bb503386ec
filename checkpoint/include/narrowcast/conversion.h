// Plans a checkpoint conversion from the headers only. CheckpointWriter executes the plan.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "narrowcast/checkpoint.h"
#include "narrowcast/selection.h"

namespace narrowcast {

// The libraries that the table of architectures describes.
inline constexpr std::array kLoaderNames = {"transformers", "vllm", "sglang"};

struct QuantizationOptions {
  std::string format;          // As for ParseFormatChoice.
  std::optional<Block> block;  // Defaults to the format's, or another one if the model needs it.
  std::optional<Rule> rule;    // Defaults to GetDefaultRule(format).
  WeightFilter filter;
  // Each is "PATTERN=FORMAT[:RULE]", and selects weights as `filter.include` does. The last one
  // that matches any member of a fused group applies to the entire group.
  std::vector<std::string> overrides;
  // The entries of kLoaderNames that must read the output correctly. If there are none,
  // transformers must, and vLLM must not misread it without an error.
  std::vector<std::string> targets;
  // Applies the options even if a loader is known to misread the result.
  bool allow_unportable = false;
  // A file that replaces the embedded table of architectures, unless this is empty.
  std::filesystem::path architectures;
  // A directory of codes and scales to write instead of quantizing, unless this is empty.
  std::filesystem::path precomputed;
  // Whether engines also quantize the inputs of nvfp4 layers, with scales from `precomputed`.
  bool quantizes_activations = false;

  // Returns INVALID_ARGUMENT if an option is malformed or contradicts another.
  absl::Status CheckCompatibility() const;
};

// How a config tells engines to quantize the input of a layer. kStatic needs a stored scale.
enum class Activations : uint8_t { kNone, kDynamic, kStatic };

// One weight of the output.
struct WeightPlan {
  const Weight* source;
  std::string name;
  Shape shape;
  // The position of this weight in `source`, if that is an expert stack that is being split.
  int64_t first_matrix = 0;
  int64_t first_row = 0;
  bool transposes = false;
  // The matrices of each expert in turn, if this is a dense stack of separately stored experts.
  std::vector<const Weight*> merged_experts;

  // The weight is quantized if `layout` is set, dequantized if `dtype` is, and otherwise copied.
  std::optional<Layout> layout;
  std::optional<Dtype> dtype;

  // These fields apply only if `layout` is set.
  std::optional<Rule> rule;
  bool stores_reciprocal = false;  // The output holds 1 / global scale.
  bool has_bf16_scales = false;  // Each f32 scale is rounded up to a bf16 value before it is used.
  Activations activations = Activations::kNone;
  std::string scale_group;  // Weights with the same value share a global scale.
  std::string fused_group;  // Weights with the same value share a format.
  // If set, the planes of this weight are written, and nothing is quantized.
  std::shared_ptr<const Weight> existing_planes;

  std::string reason;  // Why the weight is skipped. Empty if it is converted.
  // The dense tensor, or the codes, the scales, and optionally the global and the input scale.
  std::vector<SafetensorsPlan::Entry> tensors;
  std::vector<int64_t> offsets;  // The offset of each of `tensors` in the shard.

  int64_t element_count() const;
  int64_t input_bytes() const;
  int64_t output_bytes() const;
};

struct OutputShard {
  std::string name;
  std::vector<WeightPlan> weight_plans;  // Sorted by input offset.
  std::string header;
  int64_t bytes = 0;
};

// What the table of architectures predicts for one loader and one output.
struct LoaderSupport {
  enum class Outcome : uint8_t { kLoads, kFails, kMisreads };

  std::string loader;
  std::string version;
  Outcome outcome = Outcome::kLoads;
  bool is_verified = false;  // Whether the model type has been tested in this loader.
  std::string reason;        // Unless the output loads: a clause whose subject is the loader.
  std::string remedy;        // Unless the output loads: flags that serve the loader, if any do.
};

struct ConversionPlan {
  Checkpoint input;
  std::vector<OutputShard> shards;

  // The files other than shards, identified by their paths relative to the directory.
  std::map<std::string, std::string> generated_files;  // Path to contents.
  std::vector<FileRange> copied_files;
  std::map<std::string, std::string> omitted_files;  // Path to the reason for omitting it.

  // Messages for the user about automatic choices and the limitations of the output.
  std::vector<std::string> notes;
  // The device counts, up to 64, for which every quantized layer splits at block boundaries.
  std::vector<int> tensor_parallel_sizes;
  // Empty unless the output is a quantized directory with a config.
  std::vector<LoaderSupport> loaders;

  // Returns the input's shards and the files of precomputed planes, by path.
  std::map<std::filesystem::path, const InputFile*> ListSourceFiles() const;
  bool converts_any() const;
  int64_t output_bytes() const;
};

// Quantized weights that are not selected keep their codes, if the targets can read the mixture.
// Fails with INVALID_ARGUMENT if the output could not be read back, if no variant of it suits the
// targets, or if over half of the layers' weights would stay dense without `filter.include`.
absl::StatusOr<ConversionPlan> PlanQuantization(const Checkpoint& input,
                                                const QuantizationOptions& options);

// Dense tensors keep their values. `dtype` must be one of kDenseDtypes. It defaults to the dtype in
// config.json, or to bf16 if there is none. `architectures` is as in QuantizationOptions.
absl::StatusOr<ConversionPlan> PlanDequantization(const Checkpoint& input,
                                                  std::optional<Dtype> dtype = {},
                                                  const std::filesystem::path& architectures = {});

}  // namespace narrowcast

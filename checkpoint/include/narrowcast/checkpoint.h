// Reads a safetensors file or a Hugging Face model directory as a list of weights.
// docs/checkpoints.md describes the conventions that store a quantized weight as several tensors.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "narrowcast/layout.h"
#include "narrowcast/safetensors.h"

namespace narrowcast {

// Converts to and from text such as "128x128" or "1xall", where "all" is kMaxBlockDimension.
std::string FormatBlock(Block block);
absl::StatusOr<Block> ParseBlock(std::string_view text);

// The attributes of a file when the checkpoint was opened. No descriptor is kept open.
struct InputFile {
  std::filesystem::path path;
  std::string name;  // Relative to the checkpoint's directory.
  int64_t bytes = 0;
  std::string mtime;
  std::string ctime;
  FileMetadata metadata;  // Empty unless the file is a shard.
};

// A stored tensor, or any other byte range of a file.
struct FileRange {
  std::string name;
  std::string dtype;  // The safetensors name, such as "BF16".
  Shape shape;
  std::shared_ptr<const InputFile> file;
  int64_t offset = 0;
  int64_t bytes = 0;

  // Fills `output` from byte `start` of the range, contiguously or in rows of `row_bytes` that are
  // `stride` apart. Fails with FAILED_PRECONDITION if the file has changed. Thread-safe.
  absl::Status Read(int64_t start, absl::Span<uint8_t> output) const;
  absl::Status Read(int64_t start, int64_t row_bytes, int64_t stride,
                    absl::Span<uint8_t> output) const;
};

// How the stored codes and scales of a weight relate to the planes of its layout.
enum class PlaneEncoding : uint8_t {
  kNative,
  kTransposed,  // Each matrix of bytes is stored with its axes swapped.
  kInt4,        // Each e4m3 code is an integer from -8 to 7, stored in 4 bits with a bias of 8.
};

// A model tensor: either dense, with any dtype and rank, or quantized codes with their scales.
struct Weight {
  std::string name;  // The dense tensor's name, such as "model.layers.0.mlp.up_proj.weight".
  Shape shape;       // In elements. A quantized weight's blocks are along the last axis.
  FileRange data;    // The dense bytes, or the codes.

  // These fields apply only to a quantized weight.
  std::optional<Layout> layout;
  std::string_view convention;
  FileRange scales;
  FileRange global_scale;
  std::vector<FileRange> activation_scales;  // Valid only with these codes.
  PlaneEncoding encoding = PlaneEncoding::kNative;
  bool transposed = false;         // The dense tensor has the last two axes swapped.
  bool stores_reciprocal = false;  // The file holds 1 / global scale.
  bool is_written_by_narrowcast = false;

  // Set if the weight is unreadable, which only OpenLenient allows.
  std::string error_message;

  int64_t element_count() const;
  Shape dense_shape() const;
  int64_t stored_bytes() const;
  // Returns the name of a quantized weight's stored format: that of its layout, or "int4".
  std::string_view stored_format_name() const;
  // Returns f32, bf16 or f16, or std::nullopt for a quantized weight or any other dtype.
  std::optional<Dtype> dense_dtype() const;
};

// The fields of config.json that narrowcast uses.
struct ModelConfig {
  std::string text;  // The entire file, as UTF-8 JSON with sorted keys.
  std::string model_type;
  std::optional<Dtype> dtype;
  int64_t attention_head_count = 0;  // Each count is 0 if the config omits it.
  int64_t key_value_head_count = 0;
  std::optional<Block> block;  // The block size of FP8 weights.
  std::string error_message;   // Set if the quantization method is unsupported.
};

// Thread-safe and cheap to copy. A Weight remains valid while any copy exists.
class Checkpoint {
 public:
  // Reads only headers and shapes. Fails with INVALID_ARGUMENT if `path` is not a checkpoint or a
  // tensor is in no known convention, and with FAILED_PRECONDITION for a newer
  // `narrowcast.version`.
  static absl::StatusOr<Checkpoint> Open(const std::filesystem::path& path);

  // Like Open, but lists tensors in no known convention, each with an `error_message`.
  static absl::StatusOr<Checkpoint> OpenLenient(const std::filesystem::path& path);

  // Returns the error that Open would return.
  absl::Status CheckWeights() const;

  const std::filesystem::path& path() const { return state_->path; }
  bool is_directory() const { return state_->is_directory; }
  // Returns std::nullopt for a single file or a directory without config.json.
  const std::optional<ModelConfig>& config() const { return state_->config; }
  // Returns the file name of the shard index, or "" if there is no index.
  const std::string& index_name() const { return state_->index_name; }
  const std::vector<std::shared_ptr<const InputFile>>& shards() const { return state_->shards; }

  // Returns messages for the user about the stored tensors that are not among the weights.
  const std::vector<std::string>& notes() const { return state_->notes; }

  // Sorted by name.
  const std::vector<Weight>& weights() const { return state_->weights; }
  // Returns null if no weight has this name.
  const Weight* Find(std::string_view name) const;

 private:
  struct State {
    std::filesystem::path path;
    bool is_directory = false;
    std::optional<ModelConfig> config;
    std::string index_name;
    std::vector<std::shared_ptr<const InputFile>> shards;
    std::vector<Weight> weights;
    std::vector<std::string> notes;
  };

  std::shared_ptr<const State> state_;
};

// Copies the planes of a quantized weight into `planes`, in the representation and sizes that
// `weight.layout` specifies. Fails with FAILED_PRECONDITION if a file has changed.
absl::Status ReadPlanes(const Weight& weight, const MutablePlanes& planes);

// Experts stored as separate tensors: "mlp.experts.0.up_proj.weight", "mlp.experts.1..." and so on.
// Each plane of the stack is the concatenation of that plane of its experts.
struct ExpertStack {
  std::string name;  // Without the expert index: "mlp.experts.up_proj.weight".
  std::vector<const Weight*> experts;
};

// Returns the stacks whose experts are numbered consecutively from 0 and are matrices or biases of
// one shape, format and block (or dense dtype). Omits a stack that has the same name as a weight.
std::vector<ExpertStack> FindExpertStacks(const Checkpoint& checkpoint);

// Atomically creates or replaces `path`.
absl::Status ReplaceFile(const std::filesystem::path& path, absl::Span<const uint8_t> bytes);

}  // namespace narrowcast

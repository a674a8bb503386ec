// The entries of architectures.json that apply to one model. That file describes their fields.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "checkpoint/json_files.h"
#include "checkpoint/json_text.h"
#include "narrowcast/conversion.h"

namespace narrowcast::checkpoint {

using Globs = std::vector<std::string>;

// How an output stores a weight.
enum class Storage : uint8_t { kLinear, kExpert, kSplit, kStack };
// The quant_method of an output. kGptOss is "mxfp4".
enum class Method : uint8_t { kFp8, kMxfp8, kCompressedTensors, kGptOss, kHiFloat };

// The attributes of a weight that the members of a config group have in common.
struct Scheme {
  const Format* format = nullptr;  // Null for a dense weight.
  int64_t block_rows = 1;
  int64_t block_cols = 1;
  Activations activations = Activations::kNone;

  Block block() const { return {block_rows, block_cols}; }
  auto operator<=>(const Scheme&) const = default;
};

struct Conditions {
  Globs model_types, modules, methods, formats, blocks, storage, activations, traits;
  std::array<int64_t, 2> unless_multiple_of{};
};

struct Limit : Conditions {
  Globs loaders;
  std::string outcome;
  std::string reason;
  bool keep_dense = false;

  bool is_silent() const { return outcome == "misreads"; }
  bool AppliesTo(std::string_view loader) const;
};

struct ConfigPatch : Conditions {
  Json::object_t config, group, model_config;
  std::vector<std::string> ignore;
};

struct StackLayout {
  Globs model_types;
  std::map<std::string, std::vector<std::string>> tensors;
  std::string method;
  bool transposed = false;
  bool merge = false;
};

struct LoaderInfo {
  std::string version;
  std::vector<std::string> verified;
};

struct FusedLayers {
  Globs model_types;
  std::vector<std::string> leaves;
};

struct SelectedModules {
  Globs model_types, modules;
};

struct Rename {
  Globs model_types;
  std::string from, to;
};

struct ArchitectureTable {
  std::map<std::string, LoaderInfo> loaders;
  std::vector<FusedLayers> fused_layers;
  std::map<std::string, std::string> fused_names;
  std::vector<SelectedModules> selected_modules;
  std::vector<Rename> renames;
  std::vector<StackLayout> expert_stacks;
  std::vector<Limit> limits;
  std::vector<ConfigPatch> config_patches;
};

// Everything that Conditions can test about one weight of an output.
struct WeightAttributes {
  std::vector<const Conditions*> module_matches;  // From Architecture::MatchModules.
  Method method;
  Scheme scheme;
  Storage storage;
  int64_t rows;
  int64_t cols;
  bool has_mixed_formats = false;
  bool has_mixed_experts = false;

  bool has_partial_blocks() const;
  auto operator<=>(const WeightAttributes&) const = default;
};

// Not thread-safe, because it caches matches.
class Architecture {
 public:
  struct Matches {
    std::vector<const Limit*> limits;
    std::vector<const ConfigPatch*> patches;
  };

  // Uses the embedded table.
  explicit Architecture(const Checkpoint& checkpoint);
  // Uses the table in `path`, unless that is empty. Fails with INVALID_ARGUMENT if it is malformed.
  static absl::StatusOr<Architecture> Load(const Checkpoint& checkpoint,
                                           const std::filesystem::path& path);

  const ModelStructure& structure() const { return structure_; }
  const LoaderInfo& GetLoaderInfo(const std::string& loader) const;
  const StackLayout& stack_layout() const { return table_.expert_stacks.front(); }

  // Returns the names of the matrices in expert `expert` of the stack `name`, or none if the layout
  // does not split such a tensor.
  std::vector<std::string> ListExpertNames(std::string_view name, int64_t expert) const;
  // Returns the name of the stack that would contain the separate expert `name`, or "".
  std::string GetStackName(std::string_view name) const;

  // Returns whether the table selects the weight `name` in spite of the general skip rules.
  bool IsSelected(const std::string& name) const;

  // Like GetFusedGroup, but also applies the table's groups.
  std::string GetScaleGroup(std::string_view name) const;
  // Returns the name of the layer into which an engine fuses `leaf`, or "".
  std::string GetFusedName(const std::string& leaf) const;
  // Returns `name`, followed by the names that loaders may replace it with.
  std::vector<std::string> ListAliases(const std::string& name) const;

  // Returns the entries with a `modules` condition that holds for `name`.
  std::vector<const Conditions*> MatchModules(const std::string& name) const;
  const Matches& Match(const WeightAttributes& attributes) const;

 private:
  Architecture(const Checkpoint& checkpoint, ArchitectureTable table);

  ModelStructure structure_;
  ArchitectureTable table_;
  mutable std::map<WeightAttributes, Matches> cached_matches_;
};

}  // namespace narrowcast::checkpoint

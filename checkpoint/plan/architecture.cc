#include "checkpoint/plan/architecture.h"

#include <fnmatch.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "checkpoint/safetensors/file.h"
#include "checkpoint/tensor_name.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::checkpoint {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Limit, model_types, modules, methods, formats,
                                                blocks, storage, activations, traits,
                                                unless_multiple_of, loaders, outcome, reason,
                                                keep_dense)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(ConfigPatch, model_types, modules, methods, formats,
                                                blocks, storage, activations, traits,
                                                unless_multiple_of, config, group, model_config,
                                                ignore)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(StackLayout, model_types, tensors, method,
                                                transposed, merge)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(LoaderInfo, version, verified)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(FusedLayers, model_types, leaves)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(SelectedModules, model_types, modules)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Rename, model_types, from, to)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(ArchitectureTable, loaders, fused_layers,
                                                fused_names, selected_modules, renames,
                                                expert_stacks, limits, config_patches)

namespace {

// Indexed by Method, Storage and Activations.
constexpr std::array kMethodNames = {"fp8", "mxfp8", "compressed-tensors", "mxfp4", "hifloat"};
constexpr std::array kStorageNames = {"linear", "expert", "split", "stack"};
constexpr std::array kActivationNames = {"none", "dynamic", "static"};
constexpr std::array kTraitNames = {"partial_blocks", "mixed_formats", "mixed_experts"};

// Evaluates a condition, given a predicate on each of its globs.
bool EvaluateCondition(const Globs& globs, const auto& matches) {
  bool has_positive = false, has_match = false;
  for (const std::string& glob : globs) {
    if (glob.starts_with('!')) {
      if (matches(glob.substr(1))) return false;
    } else {
      has_positive = true;
      has_match = has_match || matches(glob);
    }
  }
  return has_match || !has_positive;
}

bool MatchesValues(const Globs& globs, const std::vector<std::string>& values) {
  return EvaluateCondition(globs, [&](const std::string& glob) {
    return std::ranges::any_of(values, [&](const std::string& value) {
      return fnmatch(glob.c_str(), value.c_str(), 0) == 0;
    });
  });
}

bool MatchesName(const Globs& globs, const std::string& name) {
  return !globs.empty() && EvaluateCondition(globs, [&](const std::string& glob) {
    return MatchesPattern(glob, name);
  });
}

bool MatchesConditions(const Conditions& conditions, const WeightAttributes& weight) {
  const Scheme& scheme = weight.scheme;
  const std::array traits = {weight.has_partial_blocks(), weight.has_mixed_formats,
                             weight.has_mixed_experts};
  const auto has_trait = [&](std::string_view name) {
    const bool is_negated = absl::ConsumePrefix(&name, "!");
    return traits[std::ranges::find(kTraitNames, name) - kTraitNames.begin()] != is_negated;
  };
  const auto [row_multiple, col_multiple] = conditions.unless_multiple_of;
  return (scheme.format ? MatchesValues(conditions.formats, {scheme.format->name})
                        : std::ranges::contains(conditions.formats, "dense")) &&
         (conditions.modules.empty() ||
          std::ranges::contains(weight.module_matches, &conditions)) &&
         MatchesValues(conditions.methods, {kMethodNames[std::to_underlying(weight.method)]}) &&
         MatchesValues(conditions.blocks, {FormatBlock(scheme.block())}) &&
         MatchesValues(conditions.storage, {kStorageNames[std::to_underlying(weight.storage)]}) &&
         MatchesValues(conditions.activations,
                       {kActivationNames[std::to_underlying(scheme.activations)]}) &&
         std::ranges::all_of(conditions.traits, has_trait) &&
         (row_multiple == 0 || weight.rows % row_multiple != 0 || weight.cols % col_multiple != 0);
}

// Fails for a key of `input` that is absent from `parsed`, its round trip through the structs.
absl::Status CheckKeys(const Json& input, const Json& parsed) {
  if (!input.is_structured()) return absl::OkStatus();
  size_t index = 0;
  for (const auto& [key, value] : input.items()) {
    if (key == "comment" || key == "description") continue;
    if (input.is_object() ? !parsed.contains(key) : index == parsed.size()) {
      return MakeError("it has the unknown key %s", Quote(key));
    }
    NC_RETURN_IF_ERROR(CheckKeys(value, input.is_object() ? parsed[key] : parsed[index++]));
  }
  return absl::OkStatus();
}

absl::Status CheckNames(const Globs& globs, absl::Span<const char* const> names) {
  for (std::string_view glob : globs) {
    absl::ConsumePrefix(&glob, "!");
    if (std::ranges::contains(names, glob)) continue;
    return MakeError("it has %s instead of one of %s", Quote(glob), absl::StrJoin(names, ", "));
  }
  return absl::OkStatus();
}

absl::Status CheckConditions(const Conditions& conditions) {
  if (const auto [rows, cols] = conditions.unless_multiple_of;
      (rows != 0 || cols != 0) && (rows <= 0 || cols <= 0)) {
    return MakeError("unless_multiple_of must be positive, got [%d, %d]", rows, cols);
  }
  NC_RETURN_IF_ERROR(CheckNames(conditions.methods, kMethodNames));
  NC_RETURN_IF_ERROR(CheckNames(conditions.storage, kStorageNames));
  NC_RETURN_IF_ERROR(CheckNames(conditions.activations, kActivationNames));
  return CheckNames(conditions.traits, kTraitNames);
}

absl::Status CheckTable(const ArchitectureTable& table) {
  for (const Limit& limit : table.limits) {
    NC_RETURN_IF_ERROR(CheckConditions(limit));
    NC_RETURN_IF_ERROR(CheckNames(limit.loaders, kLoaderNames));
    NC_RETURN_IF_ERROR(CheckNames({limit.outcome}, {"fails", "misreads"}));
  }
  for (const ConfigPatch& patch : table.config_patches) NC_RETURN_IF_ERROR(CheckConditions(patch));
  for (const StackLayout& layout : table.expert_stacks) {
    for (const auto& [suffix, names] : layout.tensors) {
      const auto has_index = [](const std::string& name) { return name.contains("experts.{}."); };
      if (!names.empty() && std::ranges::all_of(names, has_index)) continue;
      return MakeError("the stack %s needs names that contain experts.{}.", Quote(suffix));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<ArchitectureTable> ParseTable(std::string_view text) {
  NC_ASSIGN_OR_RETURN(const Json json, ParseJsonObject(text));
  try {
    auto table = json.get<ArchitectureTable>();
    NC_RETURN_IF_ERROR(CheckKeys(json, table));
    NC_RETURN_IF_ERROR(CheckTable(table));
    return table;
  } catch (const Json::exception& error) {
    return MakeError("%s", error.what());
  }
}

const ArchitectureTable& GetEmbeddedTable() {
  static constexpr char kJson[] = {
#embed "architectures.json"
  };
  static const auto& table = *new auto(ParseTable({kJson, sizeof(kJson)}).value());
  return table;
}

// Removes `suffix` from `name` if it consists of entire parts.
bool ConsumeParts(std::string_view& name, std::string_view suffix) {
  return (name == suffix || name.ends_with(absl::StrCat(".", suffix))) &&
         absl::ConsumeSuffix(&name, suffix);
}

}  // namespace

bool Limit::AppliesTo(std::string_view loader) const {
  return EvaluateCondition(loaders, [&](const std::string& name) { return name == loader; });
}

bool WeightAttributes::has_partial_blocks() const {
  return (scheme.block_rows != kMaxBlockDimension && rows % scheme.block_rows != 0) ||
         (scheme.block_cols != kMaxBlockDimension && cols % scheme.block_cols != 0);
}

Architecture::Architecture(const Checkpoint& checkpoint)
    : Architecture(checkpoint, GetEmbeddedTable()) {}

Architecture::Architecture(const Checkpoint& checkpoint, ArchitectureTable table)
    : structure_(GetModelStructure(checkpoint)), table_(std::move(table)) {
  const auto is_unrelated = [&](const auto& entry) {
    return !MatchesValues(entry.model_types, structure_.model_types);
  };
  std::erase_if(table_.fused_layers, is_unrelated);
  std::erase_if(table_.selected_modules, is_unrelated);
  std::erase_if(table_.renames, is_unrelated);
  std::erase_if(table_.expert_stacks, is_unrelated);
  std::erase_if(table_.limits, is_unrelated);
  std::erase_if(table_.config_patches, is_unrelated);
  if (!checkpoint.is_directory()) table_.expert_stacks.clear();
  table_.expert_stacks.resize(1);
  for (const char* loader : kLoaderNames) table_.loaders.try_emplace(loader);
}

absl::StatusOr<Architecture> Architecture::Load(const Checkpoint& checkpoint,
                                                const fs::path& path) {
  if (path.empty()) return Architecture(checkpoint);
  NC_ASSIGN_OR_RETURN(const FileRange file, GetFileRange(path.parent_path(), path.filename()));
  absl::StatusOr<ArchitectureTable> table = MakeError("it exceeds %d bytes", kMaxJsonBytes);
  if (file.bytes <= kMaxJsonBytes) {
    std::string text(file.bytes, '\0');
    NC_RETURN_IF_ERROR(file.Read(0, {reinterpret_cast<uint8_t*>(text.data()), text.size()}));
    table = ParseTable(text);
  }
  if (table.ok()) return Architecture(checkpoint, *std::move(table));
  return MakeError("cannot use %s as the table of architectures: %s", Quote(path.native()),
                   table.status().message());
}

const LoaderInfo& Architecture::GetLoaderInfo(const std::string& loader) const {
  return table_.loaders.at(loader);
}

std::vector<std::string> Architecture::ListExpertNames(std::string_view name,
                                                       int64_t expert) const {
  std::vector<std::string> names;
  for (const auto& [suffix, patterns] : stack_layout().tensors) {
    if (!ConsumeParts(name, suffix)) continue;
    for (const std::string& pattern : patterns) {
      names.push_back(
          absl::StrCat(name, absl::StrReplaceAll(pattern, {{"{}", absl::StrCat(expert)}})));
    }
    break;
  }
  return names;
}

std::string Architecture::GetStackName(std::string_view name) const {
  TensorName parsed(name);
  if (!parsed.is_single_expert()) return "";
  parsed.parts[*parsed.experts_index() + 1] = "{}";
  const std::string generic_name = parsed.module() + (parsed.is_weight ? ".weight" : "");
  for (const auto& [suffix, patterns] : stack_layout().tensors) {
    for (const std::string& pattern : patterns) {
      std::string_view prefix = generic_name;
      if (ConsumeParts(prefix, pattern)) return absl::StrCat(prefix, suffix);
    }
  }
  return "";
}

bool Architecture::IsSelected(const std::string& name) const {
  return std::ranges::any_of(table_.selected_modules, [&](const SelectedModules& entry) {
    return MatchesName(entry.modules, name);
  });
}

std::string Architecture::GetScaleGroup(std::string_view name) const {
  const TensorName parsed(name);
  for (const FusedLayers& group : table_.fused_layers) {
    if (std::ranges::contains(group.leaves, parsed.leaf())) {
      return absl::StrCat(parsed.parent(), "/", group.leaves[0]);
    }
  }
  return GetFusedGroup(name);
}

std::string Architecture::GetFusedName(const std::string& leaf) const {
  const auto found = table_.fused_names.find(leaf);
  return found == table_.fused_names.end() ? "" : found->second;
}

std::vector<std::string> Architecture::ListAliases(const std::string& name) const {
  std::vector<std::string> names = {name};
  const auto add_alias = [&](const std::string& original, const Rename& rename) {
    const std::string dotted = absl::StrReplaceAll(
        "." + original + ".",
        {{"." + rename.from + ".", rename.to.empty() ? "." : "." + rename.to + "."}});
    std::string alias = dotted.size() < 2 ? original : dotted.substr(1, dotted.size() - 2);
    if (!std::ranges::contains(names, alias)) names.push_back(alias);
    return alias;
  };
  // Different loaders apply different renames, and one loader may apply several.
  std::string cumulative = name;
  for (const Rename& rename : table_.renames) {
    add_alias(name, rename);
    cumulative = add_alias(cumulative, rename);
  }
  return names;
}

std::vector<const Conditions*> Architecture::MatchModules(const std::string& name) const {
  std::vector<const Conditions*> matches;
  const auto match = [&](const Conditions& conditions) {
    if (MatchesName(conditions.modules, name)) matches.push_back(&conditions);
  };
  std::ranges::for_each(table_.limits, match);
  std::ranges::for_each(table_.config_patches, match);
  return matches;
}

const Architecture::Matches& Architecture::Match(const WeightAttributes& attributes) const {
  const auto [entry, is_new] = cached_matches_.try_emplace(attributes);
  if (!is_new) return entry->second;
  for (const Limit& limit : table_.limits) {
    if (MatchesConditions(limit, attributes)) entry->second.limits.push_back(&limit);
  }
  for (const ConfigPatch& patch : table_.config_patches) {
    if (MatchesConditions(patch, attributes)) entry->second.patches.push_back(&patch);
  }
  return entry->second;
}

}  // namespace narrowcast::checkpoint

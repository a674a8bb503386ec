// Selects which files of a model directory to copy, other than its shards, index and config.

#include <algorithm>
#include <array>
#include <filesystem>
#include <set>
#include <system_error>
#include <utility>

#include "checkpoint/json_text.h"
#include "checkpoint/plan/assembly.h"
#include "checkpoint/safetensors/file.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::checkpoint {
namespace {

// A loader that found one of these files would silently use the input weights. Other weight files
// are copied, because a subdirectory may contain a required pooling layer or speech decoder.
constexpr std::array kStaleAtTopLevel = {
    "*pytorch_model*",     "tf_model*",          "flax_model*",
    "rust_model*",         "model.safetensors*", "model-*.safetensors",
    "model.*.safetensors", "*-of-*.safetensors", "*.index.json",
    "optimizer.*",         "original",           "metal",
    "checkpoint-*",        "global_step*"};
constexpr std::array kStaleAtAnyDepth = {"consolidated*", "*.gguf", "*.onnx*",   "*.tflite",
                                         "onnx",          "coreml", "openvino*", "*.mlpackage"};
constexpr std::array kQuantizationFiles = {"hf_quant_config.json", "quantization_config.json",
                                           "quantize_config.json", "quant_config.json",
                                           "modelopt_state*.pth",  "recipe.yaml"};

// The files of settings that may declare a quantization, such as Mistral's params.json.
constexpr std::array kSettingsFiles = {"params.json", "*config*.json"};
constexpr std::array kQuantizationEntries = {"quantization", "quantization_config",
                                             "compression_config"};

// Hidden files contain tool history or credentials.
bool IsHidden(const fs::path& component) {
  return component.native().starts_with('.') && component != ".gitattributes";
}

// A Hugging Face cache links "HUB/REPOSITORY/snapshots/REVISION/NAME" to "HUB/REPOSITORY/blobs/ID",
// which may itself be a link into "HUB/blobs".
bool IsInCacheOf(const fs::path& input, const fs::path& target) {
  for (fs::path path = input; path.has_relative_path(); path = path.parent_path()) {
    if (path.parent_path().filename() != "snapshots") continue;
    const fs::path repository = path.parent_path().parent_path();
    if (IsWithin(target, repository / "blobs") ||
        (repository.filename().native().starts_with("models--") &&
         IsWithin(target, repository.parent_path() / "blobs"))) {
      return true;
    }
  }
  return false;
}

// Outputs are published, so a link must not bring in a file that is not part of the model. Returns
// null if `link` may be followed. `input` is resolved.
const char* GetLinkOmissionReason(const fs::path& input, const fs::path& link) {
  const fs::path target = ResolvePath(link);
  if (IsInCacheOf(input, target) || IsWithin(target, input / ".git/annex/objects")) return nullptr;
  if (!IsWithin(target, input)) return "a link to a file outside the input";
  const bool is_hidden = std::ranges::any_of(target.lexically_relative(input), IsHidden);
  return is_hidden ? "a link to a hidden file" : nullptr;
}

// The output needs config.json, so a link to any model's config is followed, but not a link to
// another JSON file.
absl::Status CheckConfigLink(const fs::path& input, ConversionPlan& conversion) {
  const auto& config = conversion.input.config();
  const fs::path path = input / kConfigName;
  const char* reason = config ? GetLinkOmissionReason(input, path) : nullptr;
  if (reason == nullptr) return absl::OkStatus();
  const std::string description =
      absl::StrFormat("%s is %s, %s", kConfigName, reason, Quote(ResolvePath(path).native()));
  if (config->model_type.empty()) {
    return MakeError("%s, which has no model_type; if it is the model's config, copy it into %s",
                     description, Quote(input.native()));
  }
  conversion.notes.push_back(description + "; the output's config is derived from it.");
  return absl::OkStatus();
}

// Returns null for a file to copy or a directory to traverse.
const char* GetOmissionReason(const fs::path& input, const fs::directory_entry& entry,
                              const fs::path& name) {
  std::error_code ignored;
  if (MatchesAny(kStaleAtTopLevel, name) || MatchesAny(kStaleAtAnyDepth, name.filename())) {
    return "another copy of the weights";
  }
  if (MatchesAny(kQuantizationFiles, name)) return "describes the input's quantization";
  if (IsHidden(name.filename())) return "hidden";
  if (entry.is_directory(ignored)) return entry.is_symlink(ignored) ? "a directory link" : nullptr;
  if (!entry.is_regular_file(ignored)) return "a broken link, or not a file";
  return entry.is_symlink(ignored) ? GetLinkOmissionReason(input, entry.path()) : nullptr;
}

// Plans a copy of `file`, without any entry that describes the input's quantization.
absl::Status PlanFileCopy(FileRange file, ConversionPlan& conversion) {
  if (MatchesAny(kSettingsFiles, file.name) && file.bytes <= kMaxJsonBytes) {
    std::string text(file.bytes, '\0');
    NC_RETURN_IF_ERROR(file.Read(0, {reinterpret_cast<uint8_t*>(text.data()), text.size()}));
    // A file that is not a JSON object has no such entry.
    Json settings = ParseJsonObject(text).value_or(Json::object());
    size_t erased_count = 0;
    for (const char* key : kQuantizationEntries) erased_count += settings.erase(key);
    if (erased_count > 0) {
      conversion.generated_files[file.name] = FormatJson(settings);
      conversion.notes.push_back(
          absl::StrFormat("The entry that describes the input's quantization is removed from %s.",
                          Quote(file.name)));
      return absl::OkStatus();
    }
  }
  conversion.copied_files.push_back(std::move(file));
  return absl::OkStatus();
}

}  // namespace

absl::Status PlanOtherFiles(ConversionPlan& conversion) {
  const fs::path& directory = conversion.input.path();
  const fs::path resolved = ResolvePath(directory);
  NC_RETURN_IF_ERROR(CheckConfigLink(resolved, conversion));
  std::set<std::string> shards;
  for (const auto& shard : conversion.input.shards()) shards.insert(shard->name);
  std::error_code error, ignored;
  for (fs::recursive_directory_iterator entry(directory, error), end; !error && entry != end;
       entry.increment(error)) {
    const fs::path name = entry->path().lexically_relative(directory);
    if (shards.contains(name) || conversion.generated_files.contains(name)) continue;
    if (const char* message = GetOmissionReason(resolved, *entry, name)) {
      conversion.omitted_files[name] = message;
      entry.disable_recursion_pending();
    } else if (!entry->is_directory(ignored)) {
      NC_ASSIGN_OR_RETURN(FileRange file, GetFileRange(directory, name));
      NC_RETURN_IF_ERROR(PlanFileCopy(std::move(file), conversion));
    }
  }
  std::ranges::sort(conversion.copied_files, {}, &FileRange::name);
  return error ? MakeFileError("list", directory, error.value()) : absl::OkStatus();
}

}  // namespace narrowcast::checkpoint

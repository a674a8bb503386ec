#include "checkpoint/convert/destination.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <set>
#include <string>
#include <system_error>
#include <vector>

#include "absl/strings/str_cat.h"
#include "checkpoint/safetensors/file.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::checkpoint {
namespace {

// Files of an existing checkpoint that a differently sharded output may not replace.
constexpr std::array kShardsAndIndexes = {"model.safetensors", "*[0-9]-of-[0-9]*.safetensors",
                                          "*.safetensors.index.json"};

bool IsMountPoint(const fs::path& path) {
  struct statx info = {};
  return statx(AT_FDCWD, path.c_str(), 0, 0, &info) == 0 &&
         (info.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0;
}

absl::Status CheckNoOverlap(const ConversionPlan& conversion, const fs::path& output) {
  std::vector<fs::path> inputs = {conversion.input.path()};
  for (const auto& [path, file] : conversion.ListSourceFiles()) inputs.push_back(path);
  for (const FileRange& file : conversion.copied_files) inputs.push_back(file.file->path);
  const fs::path staging = GetStagingPath(output);
  for (const fs::path& input : inputs) {
    const fs::path path = ResolvePath(input);
    if (IsWithin(path, output) || IsWithin(path, staging) || IsWithin(output, path)) {
      return MakeError(
          "the output %s overlaps the input %s, which is never modified; specify another output",
          Quote(output.native()), Quote(input.native()));
    }
  }
  return absl::OkStatus();
}

// An empty file, as from mktemp, has no contents to lose.
absl::Status CheckReplaceableFile(const fs::path& path) {
  std::error_code ignored;
  if (fs::is_empty(path, ignored)) return absl::OkStatus();
  const absl::Status status = SafetensorsFile::Open(path).status();
  if (status.ok()) return absl::OkStatus();
  return absl::AlreadyExistsError(absl::StrFormat(
      "%s exists and is not a checkpoint, so --force cannot replace it; specify a new path, or "
      "remove the file",
      Quote(path.native())));
}

// Replacing a directory deletes its contents, so the output must replace each existing file.
absl::Status CheckReplaceable(const ConversionPlan& conversion, const fs::path& directory) {
  std::set<fs::path> output_files;
  for (const OutputShard& shard : conversion.shards) output_files.insert(shard.name);
  for (const auto& [name, text] : conversion.generated_files) output_files.insert(name);
  for (const FileRange& file : conversion.copied_files) output_files.insert(file.name);
  const auto make_error = [&](const std::string& contents) {
    return absl::AlreadyExistsError(absl::StrFormat(
        "%s contains %s, so --force cannot replace it; specify a new directory, or empty this one",
        Quote(directory.native()), contents));
  };
  bool has_weights = false;
  std::error_code error, ignored;
  for (fs::recursive_directory_iterator entry(directory, error), end; !error && entry != end;
       entry.increment(error)) {
    const fs::path name = entry->path().lexically_relative(directory);
    if (fs::is_directory(entry->symlink_status(ignored))) continue;
    if (!output_files.contains(name) && !MatchesAny(kShardsAndIndexes, name)) {
      return make_error(absl::StrCat(Quote(name.native()), ", which would be lost"));
    }
    has_weights = has_weights ||
                  (name.extension() == ".safetensors" && CheckReplaceableFile(entry->path()).ok());
  }
  if (error) return MakeFileError("list", directory, error.value());
  return has_weights ? absl::OkStatus() : make_error("no checkpoint");
}

}  // namespace

fs::path GetStagingPath(const fs::path& output) {
  return ResolvePath(output).native() + ".partial";
}

absl::Status CheckDestination(const ConversionPlan& conversion, const fs::path& output,
                              bool replace) {
  const bool is_directory = conversion.input.is_directory();
  const char* file_type = is_directory ? "directory" : "file";
  if (output.empty() ||
      (is_directory ? output.extension() == ".safetensors" : !output.has_filename())) {
    return MakeError("the output must be a %s, like the input; got %s", file_type,
                     Quote(output.native()));
  }
  if (!is_directory && output.extension() == ".json") {
    return MakeError("the output %s would be read as a JSON file; name it *.safetensors",
                     Quote(output.native()));
  }
  const fs::path path = ResolvePath(output);
  const std::string name = Quote(path.native());
  NC_RETURN_IF_ERROR(CheckNoOverlap(conversion, path));
  std::error_code ignored;
  const fs::file_status status = fs::status(path, ignored);
  if (!fs::exists(status)) return absl::OkStatus();
  if (is_directory ? !fs::is_directory(status) : !fs::is_regular_file(status)) {
    return MakeError("%s exists and is not a %s; specify a new path", name, file_type);
  }
  // Replacing the working directory would leave the caller's shell in a deleted directory.
  if (IsMountPoint(path) || path == ResolvePath(".")) {
    return MakeError("%s is %s, which cannot be replaced; specify a new path inside it", name,
                     IsMountPoint(path) ? "a mount point" : "the working directory");
  }
  if (is_directory && fs::is_empty(path, ignored)) return absl::OkStatus();
  NC_RETURN_IF_ERROR(is_directory ? CheckReplaceable(conversion, path)
                                  : CheckReplaceableFile(path));
  if (replace) return absl::OkStatus();
  return absl::AlreadyExistsError(absl::StrCat(name, " exists; pass --force to replace it"));
}

}  // namespace narrowcast::checkpoint

#include "checkpoint/convert/staging_directory.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <set>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "checkpoint/convert/destination.h"
#include "checkpoint/safetensors/file.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"
#include "narrowcast/values.h"

namespace narrowcast::checkpoint {
namespace {

constexpr char kRecordName[] = "narrowcast-job";
constexpr int64_t kCopyBytes = int64_t{4} << 20;
constexpr int64_t kFlushBytes = int64_t{64} << 20;

absl::Status CreateDirectories(const fs::path& directory) {
  std::error_code error;
  fs::create_directories(directory, error);
  return error ? MakeFileError("create the directory", directory, error.value()) : absl::OkStatus();
}

bool HasSizeAndPrefix(const fs::path& path, int64_t bytes, const std::string& text) {
  const absl::StatusOr<FileRange> file = GetFileRange(path.parent_path(), path.filename());
  std::vector<uint8_t> prefix(text.size());
  return file.ok() && file->bytes == bytes && file->Read(0, absl::MakeSpan(prefix)).ok() &&
         std::ranges::equal(prefix, AsBytes(text));
}

// Returns everything, other than its header, that the bytes of an output shard depend on.
std::string FormatJobRecord(const ConversionPlan& conversion, bool sync) {
  std::string text = "narrowcast " NARROWCAST_VERSION "\n";
  if (!sync) {  // Unflushed shards are valid only until the machine reboots.
    std::string boot_id;
    std::ifstream("/proc/sys/kernel/random/boot_id") >> boot_id;
    absl::StrAppend(&text, "not flushed ", boot_id, "\n");
  }
  for (const auto& [path, file] : conversion.ListSourceFiles()) {
    absl::StrAppend(&text, ResolvePath(path).native(), " ", file->bytes, " ", file->mtime, " ",
                    file->ctime, "\n");
  }
  // A global scale depends on other shards, so any change to the plan invalidates all shards.
  for (const OutputShard& shard : conversion.shards) {
    absl::StrAppend(&text, std::hash<std::string>()(shard.header), "\n");
    for (const WeightPlan& plan : shard.weight_plans) {
      absl::StrAppend(&text, plan.layout ? plan.layout->format().name : "", " ",
                      plan.rule ? ToString(*plan.rule) : "", " ", plan.scale_group,
                      plan.existing_planes ? " existing\n" : "\n");
    }
  }
  if (conversion.input.config()) text += conversion.input.config()->text;
  return text;
}

absl::Status CopyFile(const FileRange& source, const fs::path& target, bool sync) {
  PartialFile output;
  NC_RETURN_IF_ERROR(output.Create(target, source.bytes, sync));
  std::vector<uint8_t> bytes;
  for (int64_t offset = 0; offset < source.bytes; offset += kCopyBytes) {
    bytes.resize(std::min(kCopyBytes, source.bytes - offset));
    NC_RETURN_IF_ERROR(source.Read(offset, absl::MakeSpan(bytes)));
    NC_RETURN_IF_ERROR(output.Write(offset, bytes));
  }
  return output.Close();
}

}  // namespace

absl::Status PartialFile::Create(const fs::path& path, int64_t bytes, bool sync) {
  sync_ = sync;
  NC_RETURN_IF_ERROR(CreateDirectories(path.parent_path()));
  NC_ASSIGN_OR_RETURN(file_, File::Open(path, O_WRONLY | O_CREAT | O_EXCL));
  const bool allocated = bytes == 0 || fallocate(file_.descriptor().get(), 0, 0, bytes) == 0;
  return allocated || errno == EOPNOTSUPP ? absl::OkStatus() : MakeFileError("write", path);
}

absl::Status PartialFile::Write(int64_t offset, absl::Span<const uint8_t> bytes) {
  NC_RETURN_IF_ERROR(file_.Write(offset, bytes));
  // Starts writeback early, which shortens the flush in Close. Close reports any error.
  const int64_t unflushed = unflushed_bytes_ += std::ssize(bytes);
  if (sync_ && unflushed >= kFlushBytes && unflushed_bytes_.exchange(0) >= kFlushBytes) {
    sync_file_range(file_.descriptor().get(), 0, 0, SYNC_FILE_RANGE_WRITE);
  }
  return absl::OkStatus();
}

absl::Status PartialFile::Close() {
  File file = std::exchange(file_, File());
  if (sync_) NC_RETURN_IF_ERROR(file.Sync());
  return file.Close();
}

StagingDirectory::StagingDirectory(const ConversionPlan& conversion, const fs::path& output,
                                   const WriterOptions& options)
    : conversion_(conversion),
      output_(ResolvePath(output)),
      path_(GetStagingPath(output)),
      options_(options),
      files_(conversion.shards.size()) {}

absl::StatusOr<std::unique_ptr<StagingDirectory>> StagingDirectory::Open(
    const ConversionPlan& conversion, const fs::path& output, const WriterOptions& options) {
  NC_RETURN_IF_ERROR(CheckDestination(conversion, output, options.replace));
  std::unique_ptr<StagingDirectory> staging(new StagingDirectory(conversion, output, options));
  NC_RETURN_IF_ERROR(staging->Lock());
  NC_RETURN_IF_ERROR(staging->RemoveStaleFiles());
  NC_RETURN_IF_ERROR(staging->CheckDiskSpace());
  return staging;
}

StagingDirectory::~StagingDirectory() {
  if (!record_.descriptor()) return;
  std::error_code ignored;
  for (const fs::path& entry : ListDirectory(path_, ignored)) {
    if (entry != record_.path() && entry.extension() != ".done") fs::remove_all(entry, ignored);
  }
  if (ListDirectory(path_, ignored).size() == 1) fs::remove_all(path_, ignored);
}

fs::path StagingDirectory::GetShardPath(size_t shard, const char* state) const {
  return path_ / absl::StrCat(shard + 1, ".", state);
}

bool StagingDirectory::is_finished(size_t shard) const {
  std::error_code ignored;
  return fs::exists(GetShardPath(shard, "done"), ignored);
}

absl::Status StagingDirectory::SyncDirectory(const fs::path& directory) const {
  NC_ASSIGN_OR_RETURN(const File file, File::Open(directory, O_RDONLY | O_DIRECTORY));
  return options_.sync ? file.Sync() : absl::OkStatus();
}

absl::Status StagingDirectory::Lock() {
  std::error_code ignored;
  if (fs::is_symlink(path_, ignored) ||
      (!ListDirectory(path_, ignored).empty() && !fs::exists(path_ / kRecordName, ignored))) {
    return absl::AlreadyExistsError(Quote(path_.native()) +
                                    " is not a staging directory; move it or change the output");
  }
  NC_RETURN_IF_ERROR(CreateDirectories(path_));
  NC_ASSIGN_OR_RETURN(File record, File::Open(path_ / kRecordName, O_RDWR | O_CREAT | O_NOFOLLOW));
  // Other errors are ignored, because some network file systems do not support locks.
  if (flock(record.descriptor().get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    return absl::AbortedError(absl::StrCat("another run is writing ", Quote(output_.native()),
                                           "; wait for it, or specify another output"));
  }
  record_ = std::move(record);
  return absl::OkStatus();
}

absl::Status StagingDirectory::RemoveStaleFiles() {
  const std::string job = FormatJobRecord(conversion_, options_.sync);
  const bool is_same_job = HasSizeAndPrefix(record_.path(), std::ssize(job), job);
  std::set<fs::path> reusable;
  for (size_t i = 0; i < conversion_.shards.size() && is_same_job; ++i) {
    const OutputShard& shard = conversion_.shards[i];
    const fs::path path = GetShardPath(i, "done");
    if (HasSizeAndPrefix(path, shard.bytes, shard.header)) reusable.insert(path);
  }
  std::error_code error, ignored;
  for (const fs::path& entry : ListDirectory(path_, ignored)) {
    if (entry != record_.path() && !reusable.contains(entry)) fs::remove_all(entry, error);
    if (error) return MakeFileError("remove", entry, error.value());
  }
  // Stale shards must be removed from disk before the record describes the new job.
  NC_RETURN_IF_ERROR(SyncDirectory(path_));
  NC_RETURN_IF_ERROR(record_.Write(0, job));
  if (ftruncate(record_.descriptor().get(), std::ssize(job)) != 0) {
    return MakeFileError("write", record_.path());
  }
  return options_.sync ? record_.Sync() : absl::OkStatus();
}

absl::Status StagingDirectory::CheckDiskSpace() const {
  uintmax_t required_bytes = conversion_.output_bytes();
  for (size_t i = 0; i < conversion_.shards.size(); ++i) {
    if (is_finished(i)) required_bytes -= conversion_.shards[i].bytes;
  }
  std::error_code error;
  const fs::space_info disk = fs::space(path_, error);
  // A file system backed by an object store may report a capacity of 0.
  if (error || disk.capacity == 0 || disk.available >= required_bytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the output needs %.1f MiB more of disk space, but %s has %.1f MiB free; free some space, or "
      "write to another disk",
      required_bytes / 0x1p20, Quote(output_.parent_path().native()), disk.available / 0x1p20));
}

absl::Status StagingDirectory::StartShard(size_t shard) {
  return files_[shard].Create(GetShardPath(shard, "draft"), conversion_.shards[shard].bytes,
                              options_.sync);
}

absl::Status StagingDirectory::FinishShard(size_t shard) {
  // The header is written last, so that no reader accepts a partial file.
  NC_RETURN_IF_ERROR(files_[shard].Write(0, AsBytes(conversion_.shards[shard].header)));
  NC_RETURN_IF_ERROR(files_[shard].Close());
  return RenamePath(GetShardPath(shard, "draft"), GetShardPath(shard, "done"));
}

absl::Status StagingDirectory::BuildResult(const fs::path& result) const {
  for (const FileRange& file : conversion_.copied_files) {
    NC_RETURN_IF_ERROR(CopyFile(file, result / file.name, options_.sync));
  }
  for (const auto& [name, text] : conversion_.generated_files) {
    PartialFile output;
    NC_RETURN_IF_ERROR(output.Create(result / name, std::ssize(text), options_.sync));
    NC_RETURN_IF_ERROR(output.Write(0, AsBytes(text)));
    NC_RETURN_IF_ERROR(output.Close());
  }
  NC_RETURN_IF_ERROR(CheckDestination(conversion_, output_, options_.replace));
  for (size_t i = 0; i < conversion_.shards.size(); ++i) {
    const fs::path path = result / conversion_.shards[i].name;
    NC_RETURN_IF_ERROR(CreateDirectories(path.parent_path()));
    NC_RETURN_IF_ERROR(RenamePath(GetShardPath(i, "done"), path));
  }
  return SyncDirectory(result);
}

absl::Status StagingDirectory::Commit() {
  const bool is_directory = conversion_.input.is_directory();
  const fs::path result = is_directory ? path_ / "result" : GetShardPath(0, "done");
  NC_RETURN_IF_ERROR(is_directory ? BuildResult(result)
                                  : CheckDestination(conversion_, output_, options_.replace));
  // rename(2) replaces only an empty directory, so an existing output is moved first.
  const fs::path replaced = path_ / "replaced";
  const bool moved_output =
      is_directory && options_.replace && std::rename(output_.c_str(), replaced.c_str()) == 0;
  if (absl::Status status = RenamePath(result, output_); !status.ok()) {
    if (moved_output) std::rename(replaced.c_str(), output_.c_str());
    return status;
  }
  return SyncDirectory(output_.parent_path());
}

}  // namespace narrowcast::checkpoint

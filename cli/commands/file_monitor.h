// Detects that a served file has changed.
#pragma once

#include <sys/stat.h>

#include <filesystem>
#include <mutex>
#include <optional>
#include <tuple>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"
#include "narrowcast/names.h"

namespace narrowcast::cli {

// Tools such as rsync and image builders set mtimes explicitly, so the ctime is compared too.
// Adding or removing a hard link also updates the ctime, and is recognized by the link count. This
// class is thread-safe.
class FileMonitor {
 public:
  explicit FileMonitor(std::filesystem::path path) : path_(std::move(path)), known_(ReadState()) {}

  // Fails with FAILED_PRECONDITION if the file is missing, or is not the one that was first seen.
  absl::Status CheckUnchanged() {
    const std::lock_guard lock(mutex_);
    const std::optional<State> current = ReadState();
    if (known_ && current && current->size_and_mtime == known_->size_and_mtime) {
      if (current->ctime == known_->ctime ||
          (current->inode == known_->inode && current->link_count != known_->link_count)) {
        known_ = current;
        return absl::OkStatus();
      }
      known_.reset();  // A later link must not hide this change.
    }
    return absl::FailedPreconditionError(absl::StrFormat(
        "%s has changed since it was opened; reload it with SIGHUP, or restart the server",
        Quote(path_.string())));
  }

 private:
  struct State {
    std::tuple<int64_t, int64_t, int64_t> size_and_mtime;
    std::pair<int64_t, int64_t> ctime;
    ino_t inode;
    nlink_t link_count;
  };

  std::optional<State> ReadState() const {
    struct stat info{};
    if (stat(path_.c_str(), &info) != 0) return std::nullopt;
    return State{{info.st_size, info.st_mtim.tv_sec, info.st_mtim.tv_nsec},
                 {info.st_ctim.tv_sec, info.st_ctim.tv_nsec},
                 info.st_ino,
                 info.st_nlink};
  }

  const std::filesystem::path path_;
  std::mutex mutex_;
  std::optional<State> known_;
};

}  // namespace narrowcast::cli

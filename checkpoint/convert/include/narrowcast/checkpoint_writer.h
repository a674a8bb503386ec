// Executes a ConversionPlan.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "narrowcast/client.h"
#include "narrowcast/conversion.h"

namespace narrowcast {
namespace checkpoint {
class StagingDirectory;
}

struct WriterOptions {
  bool replace = false;  // Whether to replace an existing output.
  // Whether to flush the output to disk. If false, only a machine failure can damage the output.
  bool sync = true;
};

// Creates the output atomically. Finished shards are staged in "OUTPUT.partial", from which a later
// writer of the same conversion resumes. Memory use does not depend on tensor or shard sizes.
class CheckpointWriter {
 public:
  // Writes nothing. Returns ALREADY_EXISTS if `output` exists, unless `replace` is set and it holds
  // only a checkpoint, and INVALID_ARGUMENT if it overlaps the input or differs in file type.
  static absl::Status CheckOutput(const ConversionPlan& conversion,
                                  const std::filesystem::path& output,
                                  const WriterOptions& options = {});

  // `conversion` must outlive the result. Fails as CheckOutput does, with RESOURCE_EXHAUSTED if
  // disk space is insufficient, and with ABORTED while another writer has locked the same output.
  static absl::StatusOr<CheckpointWriter> Open(const ConversionPlan& conversion,
                                               const std::filesystem::path& output,
                                               const WriterOptions& options = {});

  // Returns the number of finished shards, including those of an earlier run.
  int finished_shard_count() const;
  // Returns the number of input bytes that remain to be converted.
  int64_t remaining_bytes() const;

  // May be called only once. Calls `progress` from several threads with completed input bytes.
  absl::Status Write(const Client& client, const std::function<void(int64_t)>& progress);

  // Returns messages for the user about the values that Write has read.
  const std::vector<std::string>& notes() const { return notes_; }

 private:
  CheckpointWriter(const ConversionPlan& conversion,
                   std::shared_ptr<checkpoint::StagingDirectory> staging)
      : conversion_(&conversion), staging_(std::move(staging)) {}

  const ConversionPlan* conversion_;
  std::shared_ptr<checkpoint::StagingDirectory> staging_;
  std::vector<std::string> notes_;
};

}  // namespace narrowcast

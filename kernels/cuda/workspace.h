// Temporary memory for the work on one stream.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "arena.h"
#include "gpu.h"

namespace narrowcast::cuda {

// Small allocations share one preallocated buffer, which is safe because the stream serializes its
// users. Memory that a captured graph refers to is retained until the workspace is destroyed.
class Workspace {
 public:
  // Frees the allocations that are made during its lifetime.
  class Scope {
   public:
    explicit Scope(Workspace& workspace)
        : workspace_(workspace),
          used_bytes_(workspace.device_arena_.used_bytes),
          allocation_count_(workspace.large_allocations_.size()) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      workspace_.device_arena_.used_bytes = used_bytes_;
      workspace_.large_allocations_.resize(allocation_count_);
    }

   private:
    Workspace& workspace_;
    int64_t used_bytes_;
    size_t allocation_count_;
  };

  // `stream` must outlive the workspace.
  static absl::StatusOr<Workspace> Create(Gpu& gpu, cudaStream_t stream);

  Gpu& gpu() const { return *gpu_; }
  cudaStream_t stream() const { return stream_; }

  absl::StatusOr<bool> IsCapturing() const;

  // Returns device memory for the work that is enqueued before it is freed by Reset or by a
  // Scope, or null if `bytes` is 0.
  absl::StatusOr<uint8_t*> Allocate(int64_t bytes);

  // Enqueues a copy of `table` into memory from Allocate. `table` may be freed on return.
  template <typename T>
  absl::StatusOr<const T*> UploadTable(const std::vector<T>& table) {
    const absl::StatusOr<uint8_t*> device = UploadBytes(table.data(), table.size() * sizeof(T));
    if (!device.ok()) return device.status();
    return reinterpret_cast<const T*>(*device);
  }

  void Reset();

  // Waits for the stream, which must not be capturing.
  absl::Status Synchronize();

 private:
  Workspace(Gpu& gpu, cudaStream_t stream) : gpu_(&gpu), stream_(stream) {}

  absl::StatusOr<uint8_t*> UploadBytes(const void* source, int64_t bytes);
  absl::StatusOr<uint8_t*> ReserveTableSource(int64_t bytes);

  Gpu* gpu_;
  cudaStream_t stream_;
  Event done_;
  Arena<DeviceMemory> device_arena_;
  std::vector<ScratchMemory> large_allocations_;
  // The pinned sources of table copies. A graph reads its sources again at each replay.
  Arena<PinnedMemory> table_arena_;
  Arena<PinnedMemory> captured_table_arena_;
  // Replaced arenas, which graphs may still refer to.
  std::vector<DeviceMemory> retained_device_memory_;
  std::vector<PinnedMemory> retained_pinned_memory_;
};

}  // namespace narrowcast::cuda

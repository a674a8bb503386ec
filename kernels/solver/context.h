#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <new>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/solver/leaf_kernels.h"
#include "narrowcast/cancellation_scope.h"
#include "narrowcast/cpu/thread_pool.h"

namespace narrowcast::solver {

// An upper bound on the packed operands that Eigen allocates on one thread.
inline constexpr int64_t kEigenBytesPerThread = 4 << 20;

inline absl::Status MakeAllocationError() {
  return absl::ResourceExhaustedError("cannot allocate the solver's temporary memory");
}

// The kernels, threads and cancellation flag of one call. It is created on the calling thread.
struct Context {
  bool is_cancelled() const { return cancelled != nullptr && *cancelled; }
  absl::Status CheckCancelled() const {
    return is_cancelled() ? absl::CancelledError("the call was cancelled") : absl::OkStatus();
  }

  // Calls `body` on each index below `count`. `work` is in the units of ThreadPool::ParallelFor.
  // Returns CANCELLED, or the error of the lowest index that fails.
  absl::Status RunTasks(int64_t count, int64_t work,
                        absl::FunctionRef<absl::Status(int64_t)> body) const {
    std::mutex mutex;
    std::atomic<int64_t> error_index = count;
    absl::Status error;
    pool.ParallelFor(count, work, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end && index < error_index && !is_cancelled(); ++index) {
        absl::Status status;
        try {
          status = body(index);
        } catch (const std::bad_alloc&) {
          status = MakeAllocationError();
        }
        if (status.ok()) continue;
        const std::lock_guard lock(mutex);
        if (index >= error_index) continue;
        error = status;
        error_index = index;
      }
    });
    return is_cancelled() ? CheckCancelled() : error;
  }

  const LevelKernels& kernels;
  cpu::ThreadPool& pool;
  const std::atomic<bool>* cancelled = CancellationScope::flag();
};

}  // namespace narrowcast::solver

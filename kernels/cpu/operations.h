// The operations of Backend and their helpers. Each runs vector kernels on the thread pool.
#pragma once

#include <atomic>

#include "kernels/cpu/kernel_tables.h"
#include "narrowcast/backend.h"
#include "narrowcast/cpu/thread_pool.h"

namespace narrowcast::cpu {

struct CpuContext {
  const KernelTable& kernel_table;
  ThreadPool& pool;
};

absl::Status Quantize(CpuContext context, const QuantizePlan& plan, const uint8_t* input,
                      const MutablePlanes& output);

absl::Status Dequantize(CpuContext context, const DequantizePlan& plan, const Planes& input,
                        uint8_t* output);

// Runs the checks of a Dequantize to f32, without writing an output.
absl::Status ValidateWeights(CpuContext context, const Layout& layout, const Planes& planes,
                             const ChunkOrigin& origin = {});

absl::Status Cast(CpuContext context, const CastPlan& plan, const uint8_t* input, uint8_t* output);

class PanelBank;
absl::Status Linear(CpuContext context, const PanelBank& bank, absl::Span<const LinearCall> calls);

absl::Status Mlp(CpuContext context, const Projections<const Bank*>& banks,
                 absl::Span<const MlpCall> calls);

struct BankRows {
  const PanelBank* bank;             // May be null if `rows` is empty.
  absl::Span<const LinearRow> rows;  // Sorted by matrix.
};

// Multiplies each bank by its rows. The banks and their matrices share the parallel loops.
absl::Status MultiplyRows(CpuContext context, absl::Span<const BankRows> products);

// Returns 1 if the format has no global scale.
inline float GetGlobalScale(const Layout& layout, const Planes& planes, int64_t matrix) {
  return layout.format().has_global_scale() ? codec::LoadAt<float>(planes.global_scales, matrix)
                                            : 1;
}

template <typename T>
void UpdateAtomicMax(std::atomic<T>& value, T candidate) {
  T current = value.load(std::memory_order_relaxed);
  while (current < candidate &&
         !value.compare_exchange_weak(current, candidate, std::memory_order_relaxed)) {
  }
}

// The lowest-index element error that any thread has found. Vector code only detects that a tile
// has an error; ScanRange locates it. The caller must still write the tile, because input in shared
// memory can change before the scan, and a successful call must not leave stale output.
class FirstElementError {
 public:
  // Records the first index in [begin, end) that `check_element(index)` reports as invalid, unless
  // an error with a lower index is already recorded.
  void ScanRange(int64_t begin, int64_t end, const auto& check_element) {
    for (int64_t index = begin; index < end && index < get().index; ++index) {
      const ElementErrorKind kind = check_element(index);
      if (kind != ElementErrorKind::kNone)
        UpdateAtomicMax(negated_key_, -(index << 3 | static_cast<int>(kind)));
    }
  }

  ElementError get() const {
    const int64_t key = -negated_key_.load(std::memory_order_relaxed);
    return {static_cast<ElementErrorKind>(key & 7), key >> 3};
  }
  bool has_error() const { return get().kind != ElementErrorKind::kNone; }

 private:
  std::atomic<int64_t> negated_key_ = -(int64_t{1} << 62);
};

}  // namespace narrowcast::cpu

// A CPU backend whose calls a test can count, block and corrupt.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <memory>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "narrowcast/backend.h"
#include "narrowcast/cancellation_scope.h"
#include "narrowcast/cpu_backend.h"

namespace narrowcast {

class SpyBackend : public Backend {
 public:
  // The number of calls that have reached the backend, including blocked ones.
  std::atomic<int> call_count = 0;
  std::atomic<int> load_count = 0;
  std::atomic<int> max_batch_size = 0;
  std::atomic<int64_t> pinned_bytes = 0;
  // Optional hooks that receive each completed output. Set them before the first call.
  std::function<void(const QuantizePlan&, const MutablePlanes&)> after_quantize;
  std::function<void(uint8_t*)> after_dequantize;
  std::function<void(uint8_t*)> after_linear;

  // While `is_blocked` is true, calls wait before they reach the CPU backend.
  void SetBlocked(bool is_blocked) {
    const absl::MutexLock lock(mutex_);
    is_unblocked_ = !is_blocked;
  }

  Device device() const override { return cpu_backend_->device(); }
  int64_t GetBankBytes(const Layout& layout) const override {
    return cpu_backend_->GetBankBytes(layout);
  }

  absl::Status Quantize(const QuantizePlan& plan, const uint8_t* input,
                        const MutablePlanes& output) override {
    absl::Status status = CountCallAndWait().Quantize(plan, input, output);
    if (after_quantize) after_quantize(plan, output);
    return status;
  }
  absl::Status Dequantize(const DequantizePlan& plan, const Planes& input,
                          uint8_t* output) override {
    absl::Status status = CountCallAndWait().Dequantize(plan, input, output);
    if (after_dequantize) after_dequantize(output);
    return status;
  }
  absl::Status Cast(const CastPlan& plan, const uint8_t* input, uint8_t* output) override {
    const CancellationScope no_cancellation(
        nullptr);  // As on a GPU, a cancelled call still writes.
    return CountCallAndWait().Cast(plan, input, output);
  }
  absl::Status ValidateWeights(const Layout& layout, const Planes& planes) override {
    return CountCallAndWait().ValidateWeights(layout, planes);
  }
  absl::StatusOr<std::unique_ptr<Bank>> Load(const Layout& layout, const Planes& planes) override {
    ++load_count;
    return CountCallAndWait().Load(layout, planes);
  }
  absl::Status Linear(const Bank& bank, absl::Span<const LinearCall> batch) override {
    max_batch_size = std::max<int>(max_batch_size, std::ssize(batch));
    absl::Status status = CountCallAndWait().Linear(bank, batch);
    if (after_linear) after_linear(batch.front().output);
    return status;
  }
  absl::Status Mlp(const Projections<const Bank*>& banks,
                   absl::Span<const MlpCall> batch) override {
    max_batch_size = std::max<int>(max_batch_size, std::ssize(batch));
    return CountCallAndWait().Mlp(banks, batch);
  }
  std::unique_ptr<HostMemoryPin> PinHostMemory(uint8_t* /*memory*/, int64_t bytes) override {
    return std::make_unique<CountedPin>(pinned_bytes, bytes);
  }

 private:
  struct CountedPin : HostMemoryPin {
    CountedPin(std::atomic<int64_t>& total, int64_t bytes) : total(total), bytes(bytes) {
      total += bytes;
    }
    ~CountedPin() override { total -= bytes; }

    std::atomic<int64_t>& total;
    const int64_t bytes;
  };

  Backend& CountCallAndWait() {
    ++call_count;
    const absl::MutexLock lock(mutex_, absl::Condition(&is_unblocked_));
    return *cpu_backend_;
  }

  const std::unique_ptr<Backend> cpu_backend_ = MakeCpuBackend().value();
  absl::Mutex mutex_;
  bool is_unblocked_ = true;
};

}  // namespace narrowcast

#include "narrowcast/codec_router.h"

#include <utility>

namespace narrowcast {
namespace {

class CodecRouter final : public CudaBackend {
 public:
  CodecRouter(std::unique_ptr<CudaBackend> gpu, std::unique_ptr<Backend> cpu,
              const CodecCosts& costs)
      : gpu_(std::move(gpu)), cpu_(std::move(cpu)), costs_(costs) {}

  absl::Status Quantize(const QuantizePlan& plan, const uint8_t* input,
                        const MutablePlanes& output) override {
    const CodecKind kind = plan.rule == Rule::kSearch && !plan.has_input_scales
                               ? CodecKind::kSearch
                               : CodecKind::kQuantize;
    const int64_t input_bytes = plan.layout.grid().element_count() * GetDtypeInfo(plan.input).bytes;
    return SelectBackend(kind, input, input_bytes, plan.layout.bytes())
        .Quantize(plan, input, output);
  }

  absl::Status Dequantize(const DequantizePlan& plan, const Planes& input,
                          uint8_t* output) override {
    return SelectBackend(CodecKind::kDequantize, output, plan.output.bytes(), plan.layout.bytes())
        .Dequantize(plan, input, output);
  }

  absl::Status Cast(const CastPlan& plan, const uint8_t* input, uint8_t* output) override {
    return SelectBackend(CodecKind::kCast, input, plan.input.bytes(), plan.output.bytes())
        .Cast(plan, input, output);
  }

  Device device() const override { return gpu_->device(); }
  absl::Status ValidateWeights(const Layout& layout, const Planes& planes) override {
    return gpu_->ValidateWeights(layout, planes);
  }
  int64_t GetBankBytes(const Layout& layout) const override { return gpu_->GetBankBytes(layout); }
  absl::StatusOr<std::unique_ptr<Bank>> Load(const Layout& layout, const Planes& planes) override {
    return gpu_->Load(layout, planes);
  }
  absl::Status Linear(const Bank& bank, absl::Span<const LinearCall> calls) override {
    return gpu_->Linear(bank, calls);
  }
  absl::Status Mlp(const Projections<const Bank*>& banks,
                   absl::Span<const MlpCall> calls) override {
    return gpu_->Mlp(banks, calls);
  }
  std::unique_ptr<HostMemoryPin> PinHostMemory(uint8_t* memory, int64_t bytes) override {
    return gpu_->PinHostMemory(memory, bytes);
  }
  bool IsPinned(const uint8_t* memory, int64_t bytes) const override {
    return gpu_->IsPinned(memory, bytes);
  }
  absl::StatusOr<int64_t> GetFreeBytes() override { return gpu_->GetFreeBytes(); }
  absl::StatusOr<std::unique_ptr<CudaQueue>> OpenQueue(CUstream_st* stream) override {
    return gpu_->OpenQueue(stream);
  }

 private:
  // The call's dense tensor determines whether it counts as pinned.
  Backend& SelectBackend(CodecKind kind, const uint8_t* dense, int64_t dense_bytes,
                         int64_t other_bytes) const {
    const DeviceCosts& costs = costs_[std::to_underlying(kind)];
    const CallCost& gpu_cost = gpu_->IsPinned(dense, dense_bytes) ? costs.pinned_gpu : costs.gpu;
    const int64_t bytes = dense_bytes + other_bytes;
    return gpu_cost.EstimateSeconds(bytes) < costs.cpu.EstimateSeconds(bytes) ? *gpu_ : *cpu_;
  }

  std::unique_ptr<CudaBackend> gpu_;
  std::unique_ptr<Backend> cpu_;
  CodecCosts costs_;
};

}  // namespace

std::unique_ptr<CudaBackend> MakeCodecRouter(std::unique_ptr<CudaBackend> gpu,
                                             std::unique_ptr<Backend> cpu,
                                             const CodecCosts& costs) {
  return std::make_unique<CodecRouter>(std::move(gpu), std::move(cpu), costs);
}

}  // namespace narrowcast

// The CUDA Backend. Each call uploads its inputs, enqueues kernels and downloads its outputs.
// Concurrent calls use separate streams, so one call's transfers overlap another's kernels.
#include "narrowcast/cuda_backend.h"

#include <condition_variable>
#include <mutex>
#include <new>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "device_bank.h"
#include "gpu.h"
#include "narrowcast/status_macros.h"
#include "pinned_ranges.h"
#include "queue.h"
#include "staging_stream.h"
#include "weight_slice.h"

namespace narrowcast {
namespace cuda {
namespace {

// A call blocks while all streams are in use.
constexpr int kStreamCount = 8;

// If `host.codes` is null, only the scales are uploaded.
absl::StatusOr<Planes> UploadPlanes(StagingStream& stream, const Layout& layout, const Planes& host,
                                    Placement placement) {
  const int64_t code_bytes = host.codes == nullptr ? 0 : layout.code_bytes();
  Planes device;
  NC_ASSIGN_OR_RETURN(device.codes, stream.AddInput(host.codes, code_bytes, placement));
  NC_ASSIGN_OR_RETURN(device.scales, stream.AddInput(host.scales, layout.scale_bytes(), placement));
  NC_ASSIGN_OR_RETURN(device.global_scales,
                      stream.AddInput(host.global_scales, layout.global_scale_bytes(), placement));
  return device;
}

// Replaces `data` with a copy in device memory, unless `dtype` is unset. Every thread block of a
// multiplication reads its inputs, so they are never mapped.
absl::Status UploadDense(StagingStream& stream, std::optional<Dtype> dtype, int64_t element_count,
                         const uint8_t*& data) {
  if (!dtype) return absl::OkStatus();
  const int64_t bytes = element_count * GetDtypeInfo(*dtype).bytes;
  NC_ASSIGN_OR_RETURN(data, stream.AddInput(data, bytes, Placement::kDevice));
  return absl::OkStatus();
}

absl::Status UploadBias(StagingStream& stream, std::optional<Dtype> dtype, const Bank* bank,
                        const uint8_t*& data) {
  if (!dtype) return absl::OkStatus();
  const Grid& grid = bank->layout().grid();
  return UploadDense(stream, dtype, grid.matrix_count * grid.rows, data);
}

Placement ChooseOutputPlacement(const auto& calls) {
  int64_t output_bytes = 0;
  for (const auto& call : calls) output_bytes += call.plan->output.bytes();
  return ChoosePlacement(output_bytes);
}

class HostBackend final : public CudaBackend {
 public:
  static absl::StatusOr<std::unique_ptr<CudaBackend>> Open(CudaOptions options) {
    NC_ASSIGN_OR_RETURN(std::unique_ptr<Gpu> gpu, Gpu::Open(std::move(options)));
    auto backend = std::make_unique<HostBackend>(std::move(gpu));
    backend->idle_streams_.resize(kStreamCount);
    for (auto& stream : backend->idle_streams_) {
      NC_ASSIGN_OR_RETURN(stream, StagingStream::Open(*backend->gpu_, backend->pinned_ranges_));
    }
    return backend;
  }

  explicit HostBackend(std::unique_ptr<Gpu> gpu) : gpu_(std::move(gpu)), pinned_ranges_(*gpu_) {}
  ~HostBackend() override { gpu_->MakeCurrent().IgnoreError(); }

  Device device() const override { return {"cuda", gpu_->name()}; }

  absl::Status Quantize(const QuantizePlan& plan, const uint8_t* input,
                        const MutablePlanes& output) override {
    return RunOnStream([&](StagingStream& stream) -> absl::Status {
      const Layout& layout = plan.layout;
      const int64_t input_bytes = layout.grid().element_count() * GetDtypeInfo(plan.input).bytes;
      const Placement placement = ChoosePlacement(input_bytes + layout.bytes());
      const auto add_plane = [&](bool is_input, uint8_t* host, int64_t bytes) {
        return is_input ? stream.AddInput(host, bytes, placement)
                        : stream.AddOutput(host, bytes, placement);
      };
      NC_ASSIGN_OR_RETURN(const uint8_t* device_input,
                          stream.AddInput(input, input_bytes, placement));
      MutablePlanes device_output;
      NC_ASSIGN_OR_RETURN(
          device_output.codes,
          stream.AddOutput(output.codes, plan.scales_only ? 0 : layout.code_bytes(), placement));
      NC_ASSIGN_OR_RETURN(device_output.scales,
                          add_plane(plan.has_input_scales, output.scales, layout.scale_bytes()));
      NC_ASSIGN_OR_RETURN(device_output.global_scales,
                          add_plane(plan.has_input_global_scales, output.global_scales,
                                    layout.global_scale_bytes()));
      return stream.queue().Quantize(plan, device_input, device_output);
    });
  }

  absl::Status Dequantize(const DequantizePlan& plan, const Planes& input,
                          uint8_t* output) override {
    return RunOnStream([&](StagingStream& stream) -> absl::Status {
      const Placement placement = ChoosePlacement(plan.layout.bytes() + plan.output.bytes());
      NC_ASSIGN_OR_RETURN(const Planes device_input,
                          UploadPlanes(stream, plan.layout, input, placement));
      NC_ASSIGN_OR_RETURN(uint8_t* const device_output,
                          stream.AddOutput(output, plan.output.bytes(), placement));
      return stream.queue().Dequantize(plan, device_input, device_output);
    });
  }

  absl::Status Cast(const CastPlan& plan, const uint8_t* input, uint8_t* output) override {
    return RunOnStream([&](StagingStream& stream) -> absl::Status {
      const Placement placement = ChoosePlacement(plan.input.bytes() + plan.output.bytes());
      NC_ASSIGN_OR_RETURN(const uint8_t* device_input,
                          stream.AddInput(input, plan.input.bytes(), placement));
      NC_ASSIGN_OR_RETURN(uint8_t* const device_output,
                          stream.AddOutput(output, plan.output.bytes(), placement));
      return stream.queue().Cast(plan, device_input, device_output);
    });
  }

  absl::Status ValidateWeights(const Layout& layout, const Planes& planes) override {
    return UploadWeights(layout, planes, nullptr);
  }

  int64_t GetBankBytes(const Layout& layout) const override {
    return DeviceBank::GetAllocationBytes(*gpu_, layout);
  }

  absl::StatusOr<std::unique_ptr<Bank>> Load(const Layout& layout, const Planes& planes) override {
    NC_ASSIGN_OR_RETURN(std::unique_ptr<DeviceBank> bank, DeviceBank::Allocate(*gpu_, layout));
    if (bank->is_tiled()) {
      // A tiled bank's scales are at most a ninth of it.
      NC_RETURN_IF_ERROR(RunOnStream([&](StagingStream& stream) -> absl::Status {
        const Planes scales = {nullptr, planes.scales, planes.global_scales};
        NC_ASSIGN_OR_RETURN(const Planes device_scales,
                            UploadPlanes(stream, layout, scales, Placement::kDevice));
        return bank->Initialize(device_scales, stream.stream());
      }));
    }
    NC_RETURN_IF_ERROR(UploadWeights(layout, planes, bank.get()));
    return bank;
  }

  absl::Status Linear(const Bank& bank, absl::Span<const LinearCall> calls) override {
    return RunOnStream([&](StagingStream& stream) -> absl::Status {
      const Grid& grid = bank.layout().grid();
      const Placement placement = ChooseOutputPlacement(calls);
      std::vector<LinearCall> device_calls(calls.begin(), calls.end());
      for (LinearCall& call : device_calls) {
        const LinearPlan& plan = *call.plan;
        NC_RETURN_IF_ERROR(
            UploadDense(stream, plan.input, plan.rows * grid.cols, call.activations));
        NC_RETURN_IF_ERROR(UploadBias(stream, plan.bias, &bank, call.bias));
        NC_ASSIGN_OR_RETURN(call.output,
                            stream.AddOutput(call.output, plan.output.bytes(), placement));
      }
      return stream.queue().Linear(bank, device_calls);
    });
  }

  absl::Status Mlp(const Projections<const Bank*>& banks,
                   absl::Span<const MlpCall> calls) override {
    return RunOnStream([&](StagingStream& stream) -> absl::Status {
      const Placement placement = ChooseOutputPlacement(calls);
      const int64_t cols = banks.up->layout().grid().cols;
      std::vector<MlpCall> device_calls(calls.begin(), calls.end());
      for (MlpCall& call : device_calls) {
        const MlpPlan& plan = *call.plan;
        NC_RETURN_IF_ERROR(UploadDense(stream, plan.input, plan.rows * cols, call.activations));
        NC_RETURN_IF_ERROR(UploadDense(stream, plan.routing_weights, plan.rows * plan.top_k,
                                       call.routing_weights));
        NC_RETURN_IF_ERROR(UploadBias(stream, plan.biases.gate, banks.gate, call.biases.gate));
        NC_RETURN_IF_ERROR(UploadBias(stream, plan.biases.up, banks.up, call.biases.up));
        NC_RETURN_IF_ERROR(UploadBias(stream, plan.biases.down, banks.down, call.biases.down));
        NC_ASSIGN_OR_RETURN(call.output,
                            stream.AddOutput(call.output, plan.output.bytes(), placement));
      }
      return stream.queue().Mlp(banks, device_calls);
    });
  }

  std::unique_ptr<HostMemoryPin> PinHostMemory(uint8_t* memory, int64_t bytes) override {
    return pinned_ranges_.Pin(memory, bytes);
  }

  bool IsPinned(const uint8_t* memory, int64_t bytes) const override {
    return pinned_ranges_.Contains(memory, bytes);
  }

  absl::StatusOr<int64_t> GetFreeBytes() override {
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    NC_RETURN_IF_ERROR(gpu_->MakeCurrent());
    NC_RETURN_IF_ERROR(gpu_->ToStatus(cudaMemGetInfo(&free_bytes, &total_bytes)));
    return static_cast<int64_t>(free_bytes);
  }

  absl::StatusOr<std::unique_ptr<CudaQueue>> OpenQueue(cudaStream_t cuda_stream) override {
    return MakeQueue(*gpu_, cuda_stream);
  }

 private:
  // Validates the weights and, unless `bank` is null, writes them to it. Only one slice at a time
  // is on the device.
  absl::Status UploadWeights(const Layout& layout, const Planes& planes, DeviceBank* bank) {
    NC_ASSIGN_OR_RETURN(const std::vector<WeightSlice> slices, SliceWeights(layout));
    for (const WeightSlice& slice : slices) {
      NC_RETURN_IF_ERROR(RunOnStream([&](StagingStream& stream) -> absl::Status {
        NC_ASSIGN_OR_RETURN(const Planes device_planes,
                            UploadPlanes(stream, slice.layout, slice.GetPlanes(layout, planes),
                                         Placement::kDevice));
        NC_RETURN_IF_ERROR(
            stream.queue().ValidateWeights(slice.layout, device_planes, slice.GetOrigin(layout)));
        if (bank == nullptr) return absl::OkStatus();
        return bank->WriteSlice(slice, device_planes, stream.stream());
      }));
    }
    return absl::OkStatus();
  }

  absl::Status RunOnStream(absl::FunctionRef<absl::Status(StagingStream&)> enqueue) {
    NC_RETURN_IF_ERROR(gpu_->MakeCurrent());
    const RelaxedCaptureScope relaxed_capture;
    const auto release_stream = [this](StagingStream* stream) {
      const std::scoped_lock lock(mutex_);
      idle_streams_.emplace_back(stream);
      stream_released_.notify_one();
    };
    const std::unique_ptr<StagingStream, decltype(release_stream)> stream(AcquireStream(),
                                                                          release_stream);
    try {
      return stream->Finish(enqueue(*stream));
    } catch (const std::bad_alloc&) {
      // Without Finish, the stream would copy this call's outputs during the next call.
      return stream->Finish(absl::ResourceExhaustedError("out of host memory; send fewer rows"));
    }
  }

  StagingStream* AcquireStream() {
    std::unique_lock lock(mutex_);
    stream_released_.wait(lock, [this] { return !idle_streams_.empty(); });
    StagingStream* stream = idle_streams_.back().release();
    idle_streams_.pop_back();
    return stream;
  }

  std::unique_ptr<Gpu> gpu_;
  PinnedRanges pinned_ranges_;
  std::mutex mutex_;
  std::condition_variable stream_released_;
  std::vector<std::unique_ptr<StagingStream>> idle_streams_;
};

}  // namespace
}  // namespace cuda

absl::StatusOr<std::unique_ptr<CudaBackend>> MakeCudaBackend(CudaOptions options) {
  return cuda::HostBackend::Open(std::move(options));
}

}  // namespace narrowcast

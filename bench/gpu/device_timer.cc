#include "device_timer.h"

#include <cuda_runtime.h>

#include <algorithm>
#include <functional>
#include <optional>
#include <random>
#include <set>
#include <vector>

#include "kernels/cuda/gpu.h"
#include "narrowcast/bench/workload.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::bench {
namespace {

using EnqueueFunction = std::function<absl::Status()>;

constexpr int kRoundCount = 9;
constexpr int64_t kMaxCopies = 64;
constexpr int64_t kMinCallsPerRound = 16;

absl::Status ToStatus(cudaError_t error) {
  return error == cudaSuccess ? absl::OkStatus() : absl::InternalError(cudaGetErrorString(error));
}

// Creates benchmark calls and owns their device buffers.
class DeviceWorkload {
 public:
  DeviceWorkload(CudaQueue& queue, cudaStream_t stream, const Spec& spec)
      : queue_(queue), stream_(stream), spec_(spec), values_(262139) {
    std::mt19937 engine;
    std::normal_distribution<float> normal(0, static_cast<float>(spec.sigma));
    for (float& value : values_) value = normal(engine);
  }

  // The total bytes read and written by all calls created so far.
  int64_t bytes() const { return bytes_; }

  // Returns a call that has its own buffers.
  absl::StatusOr<EnqueueFunction> MakeCall() {
    if (spec_.call == Call::kLinear) return MakeLinear();
    if (spec_.call == Call::kMlp) return MakeMlp();
    NC_ASSIGN_OR_RETURN(const TensorSpec tensor,
                        TensorSpec::Create(spec_.dtype, spec_.shape, "the case"));
    NC_ASSIGN_OR_RETURN(uint8_t* const dense, MakeRandomTensor(tensor));
    if (spec_.call == Call::kCast) {
      NC_ASSIGN_OR_RETURN(const Dtype target, ParseDtype(spec_.format));
      NC_ASSIGN_OR_RETURN(const CastPlan plan, PlanCast(tensor, target, {Overflow::kSaturate}));
      NC_ASSIGN_OR_RETURN(uint8_t* const output, Allocate(plan.output.bytes()));
      bytes_ += tensor.bytes() + plan.output.bytes();
      return [=, this] { return queue_.Cast(plan, dense, output); };
    }

    NC_ASSIGN_OR_RETURN(const QuantizePlan plan,
                        PlanQuantize(tensor, spec_.format, spec_.settings));
    NC_ASSIGN_OR_RETURN(const MutablePlanes planes, AllocatePlanes(plan.layout));
    EnqueueFunction quantize = [=, this] { return queue_.Quantize(plan, dense, planes); };
    NC_RETURN_IF_ERROR(quantize());
    bytes_ += plan.layout.bytes() + tensor.bytes();
    if (spec_.call == Call::kQuantize) {
      if (plan.layout.format().has_global_scale()) bytes_ += tensor.bytes();  // The amax pass.
      return quantize;
    }
    NC_ASSIGN_OR_RETURN(const DequantizePlan dequantize_plan,
                        PlanDequantize(plan.layout, spec_.dtype));
    return [=, this] { return queue_.Dequantize(dequantize_plan, planes, dense); };
  }

 private:
  struct Weights {
    Layout layout;
    Planes planes;
  };

  absl::StatusOr<MutablePlanes> AllocatePlanes(const Layout& layout) {
    MutablePlanes planes;
    NC_ASSIGN_OR_RETURN(planes.codes, Allocate(layout.code_bytes()));
    NC_ASSIGN_OR_RETURN(planes.scales, Allocate(layout.scale_bytes()));
    NC_ASSIGN_OR_RETURN(planes.global_scales, Allocate(layout.global_scale_bytes()));
    return planes;
  }

  // Returns a new bank. The weights are generated at the first call with an empty `weights`.
  absl::StatusOr<std::shared_ptr<Bank>> LoadBank(std::optional<Weights>& weights, Shape shape) {
    if (!weights) {
      if (spec_.experts > 0) shape.insert(shape.begin(), spec_.experts);
      NC_ASSIGN_OR_RETURN(const auto tensor, TensorSpec::Create(spec_.dtype, shape, "the case"));
      NC_ASSIGN_OR_RETURN(const uint8_t* dense, MakeRandomTensor(tensor));
      NC_ASSIGN_OR_RETURN(const auto plan, PlanQuantize(tensor, spec_.format, spec_.settings));
      NC_ASSIGN_OR_RETURN(const MutablePlanes planes, AllocatePlanes(plan.layout));
      NC_RETURN_IF_ERROR(queue_.Quantize(plan, dense, planes));
      weights.emplace(plan.layout, planes);
    }
    return queue_.Load(weights->layout, weights->planes);
  }

  // All calls share one buffer of activations.
  absl::StatusOr<TensorSpec> PrepareActivations(int64_t cols) {
    NC_ASSIGN_OR_RETURN(auto spec, TensorSpec::Create(spec_.dtype, {spec_.m, cols}, "activations"));
    if (activations_ == nullptr) {
      NC_ASSIGN_OR_RETURN(activations_, MakeRandomTensor(spec));
    }
    return spec;
  }

  absl::StatusOr<EnqueueFunction> MakeLinear() {
    NC_ASSIGN_OR_RETURN(const auto bank, LoadBank(weights_.up, spec_.shape));
    NC_ASSIGN_OR_RETURN(const TensorSpec activations, PrepareActivations(spec_.shape.back()));
    NC_ASSIGN_OR_RETURN(const LinearPlan plan, PlanLinear(activations, bank->layout()));
    NC_ASSIGN_OR_RETURN(uint8_t* const output, Allocate(plan.output.bytes()));
    bytes_ += bank->layout().bytes();
    return [=, this] { return queue_.Linear(*bank, {{&plan, activations_, nullptr, output}}); };
  }

  absl::StatusOr<EnqueueFunction> MakeMlp() {
    const int64_t cols = spec_.shape[0];
    NC_ASSIGN_OR_RETURN(const auto up, LoadBank(weights_.up, {2 * spec_.shape[1], cols}));
    NC_ASSIGN_OR_RETURN(const auto down, LoadBank(weights_.down, spec_.shape));
    NC_ASSIGN_OR_RETURN(const TensorSpec activations, PrepareActivations(cols));
    const std::vector<int32_t>& routing = routings_[call_count_++ % routings_.size()];
    MlpSettings settings;
    int64_t weight_bytes = up->layout().bytes() + down->layout().bytes();
    if (spec_.experts > 0) {
      NC_ASSIGN_OR_RETURN(settings.experts,
                          TensorSpec::Create(Dtype::kI32, {spec_.m, spec_.top_k}, "experts"));
      settings.expert_data = reinterpret_cast<const uint8_t*>(routing.data());
      weight_bytes = weight_bytes / spec_.experts * std::ssize(std::set(std::from_range, routing));
    }
    bytes_ += weight_bytes;
    NC_ASSIGN_OR_RETURN(
        const MlpPlan plan,
        PlanMlp(activations, {.gate_up = &up->layout(), .down = &down->layout()}, settings));
    NC_ASSIGN_OR_RETURN(uint8_t* const output, Allocate(plan.output.bytes()));
    return [=, this] {
      return queue_.Mlp({.up = up.get(), .down = down.get()},
                        {{&plan, activations_, nullptr, {}, output}});
    };
  }

  absl::StatusOr<uint8_t*> Allocate(int64_t bytes) {
    void* memory = nullptr;
    if (bytes > 0) NC_RETURN_IF_ERROR(ToStatus(cudaMalloc(&memory, bytes)));
    return memory_.emplace_back(static_cast<uint8_t*>(memory)).get();
  }

  // Fills a tensor by repeating `values_`, whose size is prime so that rows differ.
  absl::StatusOr<uint8_t*> MakeRandomTensor(const TensorSpec& tensor) {
    NC_ASSIGN_OR_RETURN(uint8_t* const result, Allocate(tensor.bytes()));
    const int64_t bytes = tensor.elements() * 4;
    NC_ASSIGN_OR_RETURN(uint8_t* const floats, Allocate(bytes));
    int64_t filled_bytes = std::min(bytes, std::ssize(values_) * 4);
    NC_RETURN_IF_ERROR(ToStatus(
        cudaMemcpyAsync(floats, values_.data(), filled_bytes, cudaMemcpyHostToDevice, stream_)));
    for (; filled_bytes < bytes; filled_bytes *= 2) {
      NC_RETURN_IF_ERROR(ToStatus(cudaMemcpyAsync(floats + filled_bytes, floats,
                                                  std::min(filled_bytes, bytes - filled_bytes),
                                                  cudaMemcpyDeviceToDevice, stream_)));
    }
    NC_ASSIGN_OR_RETURN(const TensorSpec source,
                        TensorSpec::Create(Dtype::kF32, tensor.shape(), "values"));
    NC_ASSIGN_OR_RETURN(const CastPlan plan,
                        PlanCast(source, tensor.dtype(), {Overflow::kSaturate}));
    NC_RETURN_IF_ERROR(queue_.Cast(plan, floats, result));
    NC_RETURN_IF_ERROR(queue_.Finish());
    memory_.pop_back();
    return result;
  }

  CudaQueue& queue_;
  cudaStream_t stream_;
  const Spec& spec_;
  std::vector<float> values_;
  Projections<std::optional<Weights>> weights_;  // A linear case uses only `up`.
  const uint8_t* activations_ = nullptr;
  std::vector<std::vector<int32_t>> routings_ = MakeRoutings(spec_);
  size_t call_count_ = 0;
  std::vector<cuda::DeviceMemory> memory_;
  int64_t bytes_ = 0;
};

using GraphExec = cuda::UniqueHandle<cudaGraphExec_t, cudaGraphExecDestroy>;

// Captures `call_count` calls, cycling through `calls`.
absl::StatusOr<GraphExec> CaptureCalls(cudaStream_t stream,
                                       const std::vector<EnqueueFunction>& calls,
                                       int64_t call_count) {
  NC_RETURN_IF_ERROR(ToStatus(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal)));
  absl::Status status;
  for (int64_t i = 0; status.ok() && i < call_count; ++i) status = calls[i % calls.size()]();
  cudaGraph_t graph = nullptr;
  status.Update(ToStatus(cudaStreamEndCapture(stream, &graph)));
  const cuda::UniqueHandle<cudaGraph_t, cudaGraphDestroy> owner(graph);
  NC_RETURN_IF_ERROR(status);
  cudaGraphExec_t executable = nullptr;
  NC_RETURN_IF_ERROR(ToStatus(cudaGraphInstantiate(&executable, graph, 0)));
  return GraphExec(executable);
}

// Replays are enqueued back to back, so the GPU does not wait for the host. The first is untimed.
absl::StatusOr<double> TimeReplays(CudaQueue& queue, cudaStream_t stream, const GraphExec& graph) {
  std::vector<cuda::UniqueHandle<cudaEvent_t, cudaEventDestroy>> events(kRoundCount + 1);
  for (auto& owner : events) {
    cudaEvent_t event = nullptr;
    NC_RETURN_IF_ERROR(ToStatus(cudaEventCreateWithFlags(&event, cudaEventDefault)));
    owner.reset(event);
  }
  for (const auto& event : events) {
    NC_RETURN_IF_ERROR(ToStatus(cudaGraphLaunch(graph.get(), stream)));
    NC_RETURN_IF_ERROR(ToStatus(cudaEventRecord(event.get(), stream)));
  }
  NC_RETURN_IF_ERROR(queue.Finish());
  std::vector<float> milliseconds(kRoundCount);
  for (int i = 0; i < kRoundCount; ++i) {
    NC_RETURN_IF_ERROR(
        ToStatus(cudaEventElapsedTime(&milliseconds[i], events[i].get(), events[i + 1].get())));
  }
  std::ranges::sort(milliseconds);
  return milliseconds[kRoundCount / 2] / 1e3;
}

}  // namespace

absl::StatusOr<Timing> TimeOnDevice(CudaBackend& backend, const Spec& spec) {
  cudaStream_t stream = nullptr;
  NC_RETURN_IF_ERROR(ToStatus(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking)));
  const cuda::UniqueHandle<cudaStream_t, cudaStreamDestroy> owner(stream);
  NC_ASSIGN_OR_RETURN(const std::unique_ptr<CudaQueue> queue, backend.OpenQueue(stream));
  DeviceWorkload workload(*queue, stream, spec);
  std::vector<EnqueueFunction> calls;
  do {
    NC_ASSIGN_OR_RETURN(calls.emplace_back(), workload.MakeCall());
  } while (workload.bytes() < kRotationBytes && std::ssize(calls) < kMaxCopies);

  const int64_t call_count = RoundUp(kMinCallsPerRound, std::ssize(calls));
  NC_ASSIGN_OR_RETURN(const GraphExec graph, CaptureCalls(stream, calls, call_count));
  NC_ASSIGN_OR_RETURN(const double seconds, TimeReplays(*queue, stream, graph));
  return Timing{seconds / static_cast<double>(call_count), workload.bytes() / std::ssize(calls)};
}

}  // namespace narrowcast::bench

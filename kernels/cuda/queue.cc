#include "queue.h"

#include <initializer_list>
#include <utility>

#include "absl/strings/str_cat.h"
#include "codec_params.h"
#include "device_bank.h"
#include "element_error_log.h"
#include "mlp.h"
#include "multiply.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::cuda {
namespace {

ErrorFormatter MakeErrorFormatter(const Grid& grid, const ChunkOrigin& origin,
                                  Dtype output = Dtype::kF32) {
  return [=](const ElementError& error) { return MakeElementError(error, grid, origin, output); };
}

class Queue final : public InternalQueue {
 public:
  Queue(Workspace workspace, ElementErrorLog errors)
      : gpu_(workspace.gpu()),
        stream_(workspace.stream()),
        workspace_(std::move(workspace)),
        errors_(std::move(errors)) {}
  ~Queue() override {
    gpu_.MakeCurrent().IgnoreError();
    workspace_.Synchronize().IgnoreError();
  }

  absl::Status Quantize(const QuantizePlan& plan, const uint8_t* input,
                        const MutablePlanes& output) override {
    NC_RETURN_IF_ERROR(PrepareCall({input, output.codes, output.scales, output.global_scales}));
    const Format& format = plan.layout.format();
    const Grid& grid = plan.layout.grid();
    NC_ASSIGN_OR_RETURN(ErrorWord* const error_word,
                        errors_.ReserveWord(workspace_, MakeErrorFormatter(grid, plan.origin)));
    QuantizeParams params = {
        format,     grid,  codec::MakeScaleParams(format, plan.rule, plan.target),
        plan.input, input, output,
        error_word};
    if (plan.scales_only) params.output.codes = nullptr;

    if (format.has_global_scale() && !plan.has_input_global_scales) {
      const int64_t matrix_size = grid.rows * grid.cols;
      NC_RETURN_IF_ERROR(ComputeScales(params,
                                       {grid.matrix_count, 1, matrix_size, {1, matrix_size}},
                                       grid.matrix_count, ChooseGlobalScales));
    }
    if (grid.element_count() == 0) return absl::OkStatus();
    if (!plan.has_input_scales && plan.rule == Rule::kSearch) {
      NC_RETURN_IF_ERROR(gpu_.ToStatus(QuantizeBySearch(params, stream_)));
    } else if (!plan.has_input_scales && FitsTiles(grid)) {
      NC_RETURN_IF_ERROR(gpu_.ToStatus(QuantizeTiles(params, stream_)));
    } else {
      if (!plan.has_input_scales) {
        NC_RETURN_IF_ERROR(ComputeScales(params, grid, grid.scale_count(), ChooseScales));
      }
      if (!plan.scales_only) NC_RETURN_IF_ERROR(gpu_.ToStatus(EncodeElements(params, stream_)));
    }
    if (!plan.has_input_scales && !plan.has_input_global_scales) return absl::OkStatus();
    return EnqueueValidation(plan.layout, params.output, error_word);
  }

  absl::Status Dequantize(const DequantizePlan& plan, const Planes& input,
                          uint8_t* output) override {
    NC_RETURN_IF_ERROR(PrepareCall({input.codes, input.scales, input.global_scales, output}));
    const Grid& grid = plan.layout.grid();
    const Dtype dtype = plan.output.dtype();
    NC_ASSIGN_OR_RETURN(
        ErrorWord* const error_word,
        errors_.ReserveWord(workspace_, MakeErrorFormatter(grid, plan.origin, dtype)));
    return gpu_.ToStatus(DequantizeElements(
        {plan.layout.format(), grid, input, dtype, output, error_word}, stream_));
  }

  absl::Status Cast(const CastPlan& plan, const uint8_t* input, uint8_t* output) override {
    NC_RETURN_IF_ERROR(PrepareCall({input, output}));
    if (plan.input.elements() == 0) return absl::OkStatus();
    if (plan.copy) {
      // The pointers may also be mapped host memory.
      return gpu_.ToStatus(
          cudaMemcpyAsync(output, input, plan.input.bytes(), cudaMemcpyDefault, stream_));
    }
    const Dtype target = plan.output.dtype();
    NC_ASSIGN_OR_RETURN(
        ErrorWord* const error_word,
        errors_.ReserveWord(workspace_, [origin = plan.origin, target](const ElementError& error) {
          return MakeCastError(error, origin, target);
        }));
    return gpu_.ToStatus(CastElements({plan.input.dtype(), target, plan.overflow,
                                       plan.input.elements(), input, output, error_word},
                                      stream_));
  }

  absl::Status Linear(const Bank& bank, absl::Span<const LinearCall> calls) override {
    for (const LinearCall& call : calls) {
      NC_RETURN_IF_ERROR(
          PrepareCall({call.activations, call.plan->bias ? call.bias : nullptr, call.output}));
    }
    return ForEachRowGroup(bank.layout().grid(), calls, [&](absl::Span<const LinearRow> rows) {
      return Multiply(workspace_, static_cast<const DeviceBank&>(bank), rows);
    });
  }

  absl::Status Mlp(const Projections<const Bank*>& banks,
                   absl::Span<const MlpCall> calls) override {
    for (const MlpCall& call : calls) {
      const MlpPlan& plan = *call.plan;
      NC_RETURN_IF_ERROR(PrepareCall(
          {call.activations, call.output, plan.routing_weights ? call.routing_weights : nullptr,
           plan.biases.gate ? call.biases.gate : nullptr, plan.biases.up ? call.biases.up : nullptr,
           plan.biases.down ? call.biases.down : nullptr}));
    }
    return EnqueueMlp(workspace_, banks, calls);
  }

  absl::Status ValidateWeights(const Layout& layout, const Planes& planes,
                               const ChunkOrigin& origin) override {
    NC_RETURN_IF_ERROR(PrepareCall({planes.codes, planes.scales, planes.global_scales}));
    NC_ASSIGN_OR_RETURN(ErrorWord* const error_word,
                        errors_.ReserveWord(workspace_, MakeErrorFormatter(layout.grid(), origin)));
    return EnqueueValidation(layout, planes, error_word);
  }

  absl::StatusOr<std::unique_ptr<Bank>> Load(const Layout& layout, const Planes& planes) override {
    NC_RETURN_IF_ERROR(PrepareBlockingCall("Load"));
    NC_RETURN_IF_ERROR(ValidateWeights(layout, planes, {}));
    NC_RETURN_IF_ERROR(Finish());
    NC_ASSIGN_OR_RETURN(std::unique_ptr<DeviceBank> bank, DeviceBank::Allocate(gpu_, layout));
    NC_RETURN_IF_ERROR(bank->Initialize(planes, stream_));
    NC_RETURN_IF_ERROR(bank->WriteSlice({layout}, planes, stream_));
    NC_RETURN_IF_ERROR(workspace_.Synchronize());
    return bank;
  }

  absl::Status Finish() override {
    NC_RETURN_IF_ERROR(PrepareBlockingCall("Finish"));
    return errors_.TakeFirstError(workspace_);
  }

  bool has_unchecked_calls() const override { return errors_.has_unchecked_calls(); }

 private:
  absl::Status PrepareBlockingCall(std::string_view method) {
    NC_RETURN_IF_ERROR(gpu_.MakeCurrent());
    NC_ASSIGN_OR_RETURN(const bool is_capturing, workspace_.IsCapturing());
    if (!is_capturing) return absl::OkStatus();
    return absl::FailedPreconditionError(absl::StrCat(
        method,
        " waits for the stream, so it cannot be captured in a CUDA graph; call it after "
        "cudaStreamEndCapture"));
  }

  absl::Status PrepareCall(std::initializer_list<const uint8_t*> pointers) {
    // A misaligned access would corrupt the CUDA context of the entire process.
    for (const uint8_t* pointer : pointers) {
      if (reinterpret_cast<uintptr_t>(pointer) % 16 != 0) {
        return absl::InvalidArgumentError("device pointers must be aligned to 16 bytes");
      }
    }
    return gpu_.MakeCurrent();
  }

  absl::Status EnqueueValidation(const Layout& layout, const Planes& planes,
                                 ErrorWord* error_word) {
    return gpu_.ToStatus(DequantizeElements(
        {layout.format(), layout.grid(), planes, Dtype::kF32, nullptr, error_word}, stream_));
  }

  // Computes the amax of each block of `blocks`, then launches `choose_scales` on the results.
  absl::Status ComputeScales(const QuantizeParams& params, const Grid& blocks, int64_t block_count,
                             decltype(ChooseScales)* choose_scales) {
    if (block_count == 0) return absl::OkStatus();
    const int64_t bytes = block_count * int64_t{sizeof(float)};
    const Workspace::Scope scope(workspace_);
    NC_ASSIGN_OR_RETURN(uint8_t* const scratch, workspace_.Allocate(bytes));
    auto* amaxes = reinterpret_cast<float*>(scratch);
    NC_RETURN_IF_ERROR(gpu_.ToStatus(cudaMemsetAsync(amaxes, 0, bytes, stream_)));
    if (blocks.element_count() > 0) {
      NC_RETURN_IF_ERROR(gpu_.ToStatus(FindAmaxes(params, blocks, amaxes, stream_)));
    }
    return gpu_.ToStatus(choose_scales(params, amaxes, stream_));
  }

  Gpu& gpu_;
  cudaStream_t stream_;
  Workspace workspace_;
  ElementErrorLog errors_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<InternalQueue>> MakeQueue(Gpu& gpu, cudaStream_t stream) {
  NC_RETURN_IF_ERROR(gpu.MakeCurrent());
  NC_ASSIGN_OR_RETURN(Workspace workspace, Workspace::Create(gpu, stream));
  NC_ASSIGN_OR_RETURN(ElementErrorLog errors, ElementErrorLog::Create(workspace));
  return std::make_unique<Queue>(std::move(workspace), std::move(errors));
}

}  // namespace narrowcast::cuda

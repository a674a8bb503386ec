// The elementwise steps of Mlp. Each thread computes one element.
#include "locator.cuh"
#include "mlp_params.h"
#include "narrowcast/codec/activation.h"
#include "row.cuh"

namespace narrowcast::cuda {
namespace {

NC_DEVICE float ActivateGate(const Activation& activation, float gate) {
  switch (activation.kind) {
    case ActivationKind::kSilu:
      return codec::Activate<ActivationKind::kSilu>(activation, gate);
    case ActivationKind::kGelu:
      return codec::Activate<ActivationKind::kGelu>(activation, gate);
    case ActivationKind::kGeluTanh:
      return codec::Activate<ActivationKind::kGeluTanh>(activation, gate);
    default:
      return codec::Activate<ActivationKind::kRelu2>(activation, gate);
  }
}

__global__ void ActivateSlotsKernel(MlpParams params, Divider cols) {
  const auto [index, col] = cols.Divide(GetGlobalThreadIndex());
  if (index >= params.slots.count) return;
  uint8_t* slot = params.scratch + index * params.slots.slot_bytes;
  const auto* sums = reinterpret_cast<const float*>(slot);
  const bool is_interleaved = params.gate_layout == GateLayout::kInterleaved;
  float value = ActivateGate(params.activation, sums[is_interleaved ? 2 * col : col]);
  if (params.gate_layout != GateLayout::kNone) {
    value *= codec::ClampUpProjection(params.activation,
                                      sums[is_interleaved ? 2 * col + 1 : cols.divisor() + col]);
  }
  StoreDense(params.slot_infos[index].hidden_dtype, slot + params.slots.hidden_offset, col, value);
}

__global__ void SumSlotsKernel(MlpParams params, Divider cols) {
  const auto [index, col] = cols.Divide(GetGlobalThreadIndex());
  if (index >= params.sum_count) return;
  const RoutedSum sum = params.sums[index];
  float value = 0;
  for (int64_t slot = sum.first_slot; slot < sum.first_slot + sum.slot_count; ++slot) {
    const SlotInfo info = params.slot_infos[slot];
    const float weight =
        info.routing_weight == nullptr ? 1 : LoadDense(info.weight_dtype, info.routing_weight, 0);
    const float term = LoadDense(Dtype::kF32, params.scratch + slot * params.slots.slot_bytes, col);
    value = __fmaf_rn(weight, term, value);
  }
  StoreDense(sum.output_dtype, sum.output, col, value);
}

}  // namespace

cudaError_t ActivateSlots(const MlpParams& params, cudaStream_t stream) {
  const int64_t cols = params.slots.hidden_cols;
  return LaunchKernel(ActivateSlotsKernel, MakeLaunchShape(params.slots.count * cols), stream,
                      params, Divider(cols));
}

cudaError_t SumSlots(const MlpParams& params, cudaStream_t stream) {
  const int64_t cols = params.slots.output_cols;
  return LaunchKernel(SumSlotsKernel, MakeLaunchShape(params.sum_count * cols), stream, params,
                      Divider(cols));
}

}  // namespace narrowcast::cuda

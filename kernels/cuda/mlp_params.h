// Kernel launchers for the elementwise steps of Mlp, between and after its multiplications.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "narrowcast/activation.h"
#include "narrowcast/mlp_slots.h"

namespace narrowcast::cuda {

struct MlpParams {
  Activation activation;
  GateLayout gate_layout;
  MlpSlots slots;  // `count` is the number of slots in use.
  uint8_t* scratch;
  const SlotInfo* slot_infos;
  const RoutedSum* sums;
  int64_t sum_count;
};

cudaError_t ActivateSlots(const MlpParams& params, cudaStream_t stream);

cudaError_t SumSlots(const MlpParams& params, cudaStream_t stream);

}  // namespace narrowcast::cuda

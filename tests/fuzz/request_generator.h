// Generates requests in which most fields are valid, so that they reach every check of the server.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "narrowcast/tensor.h"
#include "narrowcast/v1/narrowcast.pb.h"
#include "tests/fuzz/fuzz_input_reader.h"

namespace narrowcast {

class RequestGenerator {
 public:
  static constexpr int64_t kRegionBytes = 32 << 10;

  // Shared payloads are written to `region`, which is registered with the server as `region_id`.
  RequestGenerator(FuzzInputReader& reader, std::string region_id, uint8_t* region)
      : reader_(reader), region_id_(std::move(region_id)), region_(region) {}

  v1::QuantizeRequest MakeQuantizeRequest();
  v1::DequantizeRequest MakeDequantizeRequest();
  v1::CastRequest MakeCastRequest();
  // Uses `bank`, or inline weights if `bank` has no id.
  v1::PlanarLinearRequest MakeLinearRequest(const v1::Bank& bank);
  std::vector<v1::LoadBankRequest> MakeUploadRequests();
  // Each passes its uploads to the argument, which returns the id, or "" for a failed upload.
  v1::MlpRequest MakeMlpRequest(
      absl::FunctionRef<std::string(const v1::LoadBankRequest&)> load_bank);
  v1::QuantizeRequest MakeCalibratedRequest(
      absl::FunctionRef<std::string(const v1::LoadHessianRequest&)> load_hessian);

 private:
  // Each returns its argument, or with low probability a mutated value.
  int64_t MaybeMutate(int64_t value);
  std::string MaybeMutate(const char* name);

  Shape MakeShape(int64_t min_rank, int64_t max_rank);
  Dtype PickFloatDtype();
  std::string MakeBytes(int64_t byte_count);
  absl::Cord MakePayload(int64_t byte_count, v1::Place* slice);
  void MaybeSetSlice(int64_t byte_count, v1::Place* slice);
  void MaybeSetBlock(auto& message);
  void MaybeSetOrigin(auto& message);
  float MakeFloat();
  void FillExperts(const Shape& shape, int64_t expert_count, v1::Tensor* experts);
  // Each returns the element count, or 0 if `shape` is invalid.
  int64_t FillTensor(Dtype dtype, const Shape& shape, v1::Tensor* tensor);
  int64_t FillWeights(const Shape& shape, bool allow_slices, v1::QuantizedTensor* tensor);

  FuzzInputReader& reader_;
  const std::string region_id_;
  uint8_t* const region_;
  int64_t next_offset_ = 0;
};

}  // namespace narrowcast

// Resolves a call's payloads, inline or in shared regions, to buffers for the kernels.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "narrowcast/v1/narrowcast.pb.h"
#include "server/handlers/handler.h"

namespace narrowcast::server {

class InputBuffer {
 public:
  // Returns the payload as contiguous memory, which copies a fragmented inline payload.
  const uint8_t* data();
  void CopyTo(uint8_t* destination) const;

 private:
  friend class PayloadResolver;

  absl::Cord payload_;
  std::span<const uint8_t> region_data_;
};

class OutputBuffer {
 public:
  // Returns the buffer. The first call allocates it unless it is in a region.
  uint8_t* data();
  // Sets this buffer as the data of the response's `tensor`, and returns data().
  uint8_t* AttachToTensor(const TensorSpec& spec, v1::Tensor* tensor);
  // Returns the inline payload, which gRPC sends without a copy. Empty for an output in a region.
  const absl::Cord& payload() const { return payload_; }

 private:
  friend class PayloadResolver;

  int64_t bytes_ = 0;
  uint8_t* data_ = nullptr;
  absl::Cord payload_;
};

struct InputPlanes {
  Planes planes() { return {codes.data(), scales.data(), global_scales.data()}; }

  InputBuffer codes;
  InputBuffer scales;
  InputBuffer global_scales;
};

// Validates each payload of one call as it is added. `field` names the Place field in errors.
class PayloadResolver {
 public:
  explicit PayloadResolver(const HandlerContext& context) : context_(context) {}

  // The caller must check the length of each input, using wire::GetPayloadBytes.
  absl::StatusOr<InputBuffer> AddInput(const absl::Cord& payload, const v1::Place& slice,
                                       std::string_view field);
  absl::StatusOr<InputBuffer> AddInput(const v1::Tensor& tensor, std::string_view field) {
    return AddInput(tensor.data(), tensor.data_place(), field);
  }
  absl::StatusOr<InputPlanes> AddInput(const v1::QuantizedTensor& tensor);
  // A plan copies the expert indices, so the message limit applies to them even in a region. It
  // reads each index once, so a client that modifies them cannot bypass their validation.
  absl::StatusOr<InputBuffer> AddExperts(const v1::Tensor& experts);

  // Outputs must be added after all inputs, so that every overlap is detected.
  absl::StatusOr<OutputBuffer> AddOutput(int64_t bytes, const v1::Place& slice,
                                         std::string_view field = "output_place");

  // Returns a work item with the payloads' memory requirement and regions, and no task.
  WorkItem MakeWorkItem() const;

 private:
  struct ResolvedSlice {
    RegionRegistry::Handle region;
    const v1::Place* slice;
    std::string_view field;
  };

  absl::StatusOr<uint8_t*> ResolveSlice(const v1::Place& slice, std::string_view field);

  const HandlerContext& context_;
  std::vector<ResolvedSlice> resolved_slices_;
  int64_t request_bytes_ = 0;
  int64_t response_bytes_ = 0;
};

}  // namespace narrowcast::server

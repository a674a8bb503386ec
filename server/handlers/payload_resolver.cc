#include "server/handlers/payload_resolver.h"

#include <algorithm>
#include <new>
#include <utility>

#include "absl/strings/str_format.h"
#include "narrowcast/status_macros.h"
#include "narrowcast/wire/messages.h"

namespace narrowcast::server {
namespace {

bool SlicesOverlap(const v1::Place& a, const v1::Place& b) {
  return std::max(a.offset(), b.offset()) <
         std::min(a.offset() + a.length(), b.offset() + b.length());
}

}  // namespace

const uint8_t* InputBuffer::data() {
  if (!region_data_.empty()) return region_data_.data();
  return reinterpret_cast<const uint8_t*>(payload_.Flatten().data());
}

void InputBuffer::CopyTo(uint8_t* destination) const {
  std::ranges::copy(region_data_, destination);
  wire::CopyPayload(payload_, destination);
}

uint8_t* OutputBuffer::data() {
  if (data_ != nullptr || bytes_ == 0) return data_;
  static constexpr std::align_val_t kCacheLineAlignment{64};
  void* buffer = ::operator new(bytes_, kCacheLineAlignment);
  payload_ =
      absl::MakeCordFromExternal({static_cast<char*>(buffer), static_cast<size_t>(bytes_)},
                                 [buffer] { ::operator delete(buffer, kCacheLineAlignment); });
  return data_ = static_cast<uint8_t*>(buffer);
}

uint8_t* OutputBuffer::AttachToTensor(const TensorSpec& spec, v1::Tensor* tensor) {
  uint8_t* buffer = data();
  wire::WriteSpec(spec.dtype(), spec.shape(), tensor);
  tensor->set_data(payload_);
  return buffer;
}

absl::StatusOr<InputBuffer> PayloadResolver::AddInput(const absl::Cord& payload,
                                                      const v1::Place& slice,
                                                      std::string_view field) {
  InputBuffer input;
  if (!wire::IsSet(slice)) {
    request_bytes_ += static_cast<int64_t>(payload.size());
    input.payload_ = payload;
    return input;
  }
  if (!payload.empty()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the inline payload must be empty when %s is set, got %d bytes", field, payload.size()));
  }
  NC_ASSIGN_OR_RETURN(const uint8_t* data, ResolveSlice(slice, field));
  input.region_data_ = {data, static_cast<size_t>(slice.length())};
  return input;
}

absl::StatusOr<InputBuffer> PayloadResolver::AddExperts(const v1::Tensor& experts) {
  const uint64_t bytes = wire::GetPayloadBytes(experts.data(), experts.data_place());
  if (std::cmp_greater(bytes, context_.options.max_message_bytes)) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("experts has %d bytes, over the message limit of %d; send fewer rows",
                        bytes, context_.options.max_message_bytes));
  }
  return AddInput(experts, "experts.data_place");
}

absl::StatusOr<InputPlanes> PayloadResolver::AddInput(const v1::QuantizedTensor& tensor) {
  InputPlanes planes;
  NC_ASSIGN_OR_RETURN(planes.codes, AddInput(tensor.data(), tensor.data_place(), "data_place"));
  NC_ASSIGN_OR_RETURN(planes.scales,
                      AddInput(tensor.scales(), tensor.scales_place(), "scales_place"));
  NC_ASSIGN_OR_RETURN(
      planes.global_scales,
      AddInput(tensor.global_scale(), tensor.global_scale_place(), "global_scale_place"));
  return planes;
}

absl::StatusOr<OutputBuffer> PayloadResolver::AddOutput(int64_t bytes, const v1::Place& slice,
                                                        std::string_view field) {
  OutputBuffer output;
  output.bytes_ = bytes;
  if (!wire::IsSet(slice)) {
    response_bytes_ += bytes;
    if (response_bytes_ <= context_.options.max_message_bytes) return output;
    return absl::ResourceExhaustedError(
        absl::StrFormat("the output needs %d bytes, over the message limit of %d; split the tensor "
                        "into chunks, as the SDKs do",
                        response_bytes_, context_.options.max_message_bytes));
  }
  if (slice.length() != bytes) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s needs a length of %d bytes, got %d", field, bytes, slice.length()));
  }
  NC_ASSIGN_OR_RETURN(output.data_, ResolveSlice(slice, field));
  for (const ResolvedSlice& other :
       std::span(resolved_slices_).first(resolved_slices_.size() - 1)) {
    if (other.region->file_id == resolved_slices_.back().region->file_id &&
        SlicesOverlap(*other.slice, slice)) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "%s overlaps %s; an output must not overlap another payload", field, other.field));
    }
  }
  return output;
}

WorkItem PayloadResolver::MakeWorkItem() const {
  WorkItem item{.reserved_bytes = request_bytes_ + response_bytes_,
                .response_bytes = response_bytes_,
                .is_cancellable = true};
  for (const ResolvedSlice& entry : resolved_slices_)
    item.regions.emplace(entry.slice->region(), entry.region);
  return item;
}

absl::StatusOr<uint8_t*> PayloadResolver::ResolveSlice(const v1::Place& slice,
                                                       std::string_view field) {
  NC_ASSIGN_OR_RETURN(const RegionRegistry::Handle region, context_.regions.Find(slice.region()));
  if (slice.offset() < 0 || slice.length() < 0 ||
      slice.length() > region->size() - slice.offset()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s must be within its region of %d bytes, got offset %d and length %d",
                        field, region->size(), slice.offset(), slice.length()));
  }
  resolved_slices_.push_back({region, &slice, field});
  return region->memory.get() + slice.offset();
}

}  // namespace narrowcast::server

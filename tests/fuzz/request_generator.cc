#include "tests/fuzz/request_generator.h"

#include <algorithm>
#include <bit>

#include "narrowcast/names.h"
#include "narrowcast/wire/messages.h"

namespace narrowcast {
namespace {

constexpr int64_t kMaxPayloadBytes = 64 << 10;
constexpr int kMutationOdds = 64;

int64_t CountElementsOrZero(const Shape& shape) { return CountElements(shape, "").value_or(0); }

}  // namespace

int64_t RequestGenerator::MaybeMutate(int64_t value) {
  if (!reader_.NextOneIn(kMutationOdds)) return value;
  const auto base = static_cast<uint64_t>(reader_.PickOneOf<int64_t>(
      {value, 0, int64_t{1} << reader_.NextBelow(63), INT32_MAX, INT64_MAX, INT64_MIN}));
  return static_cast<int64_t>(base + reader_.NextBelow(3) - 1);
}

std::string RequestGenerator::MaybeMutate(const char* name) {
  if (!reader_.NextOneIn(kMutationOdds)) return name;
  std::string text = reader_.NextBytes(reader_.NextBelow(12));
  for (char& character : text) character &= 0x7F;  // Protobuf serializes only valid UTF-8.
  return text;
}

Shape RequestGenerator::MakeShape(int64_t min_rank, int64_t max_rank) {
  Shape shape(reader_.NextOneIn(kMutationOdds)
                  ? reader_.NextBelow(kMaxRank + 3)
                  : min_rank + reader_.NextBelow(max_rank - min_rank + 1));
  for (int64_t& dimension : shape)
    dimension = MaybeMutate(reader_.PickOneOf<int64_t>({1, 1, 2, 2, 3, 5, 17, 33, 0}));
  if (!shape.empty() && !reader_.NextOneIn(4))
    shape.back() = MaybeMutate(32 << reader_.NextBelow(4));
  return shape;
}

Dtype RequestGenerator::PickFloatDtype() {
  if (reader_.NextOneIn(16)) return static_cast<Dtype>(reader_.NextBelow(kDtypes.size()));
  return reader_.PickOneOf({Dtype::kF32, Dtype::kBf16, Dtype::kF16});
}

// Returns a repeated pattern that usually decodes to finite values, sometimes with one special
// byte.
std::string RequestGenerator::MakeBytes(int64_t byte_count) {
  byte_count = MaybeMutate(byte_count);
  std::string bytes(byte_count < 0 || byte_count > kMaxPayloadBytes ? 0 : byte_count, '\0');
  std::string pattern = reader_.NextBytes(4) + "0000";
  if (!reader_.NextOneIn(8)) {
    for (char& byte : pattern) byte &= 0x3F;
  }
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = pattern[i % 4];
  if (!bytes.empty() && reader_.NextOneIn(4)) {
    bytes[reader_.NextBelow(bytes.size())] =
        reader_.PickOneOf<char>({'\x7F', '\xFF', '\x80', '\x7E', 0});
  }
  return bytes;
}

void RequestGenerator::MaybeSetSlice(int64_t byte_count, v1::Place* slice) {
  if (slice == nullptr || !reader_.NextOneIn(4)) return;
  const int64_t length = std::clamp<int64_t>(byte_count, 0, kRegionBytes);
  const int64_t next_offset = next_offset_ + reader_.NextBelow(3);
  const int64_t offset = reader_.PickOneOf(
      {next_offset, next_offset, next_offset, next_offset / 2, kRegionBytes - length});
  next_offset_ = next_offset + length;
  slice->set_region(MaybeMutate(region_id_.c_str()));
  slice->set_offset(MaybeMutate(offset));
  slice->set_length(MaybeMutate(byte_count));
}

absl::Cord RequestGenerator::MakePayload(int64_t byte_count, v1::Place* slice) {
  const std::string bytes = MakeBytes(byte_count);
  MaybeSetSlice(byte_count, slice);
  if (slice == nullptr || !wire::IsSet(*slice) || reader_.NextOneIn(kMutationOdds))
    return absl::Cord(bytes);
  if (slice->offset() >= 0 && slice->offset() <= kRegionBytes - std::ssize(bytes)) {
    std::ranges::copy(bytes, region_ + slice->offset());
  }
  return {};
}

void RequestGenerator::MaybeSetBlock(auto& message) {
  if (!reader_.NextOneIn(3)) return;
  message.mutable_block()->set_rows(MaybeMutate(reader_.PickOneOf<int64_t>({1, 1, 2, 3, 7, 128})));
  message.mutable_block()->set_cols(
      MaybeMutate(reader_.PickOneOf<int64_t>({32, 16, 1, 3, 50, 4000})));
}

void RequestGenerator::MaybeSetOrigin(auto& message) {
  if (!reader_.NextOneIn(4)) return;
  wire::WriteOrigin({MaybeMutate(reader_.NextBelow(256)), MaybeMutate(100), MaybeMutate(1000)},
                    message.mutable_origin());
}

float RequestGenerator::MakeFloat() {
  return std::bit_cast<float>(static_cast<uint32_t>(reader_.NextBelow(1ULL << 32)));
}

void RequestGenerator::FillExperts(const Shape& shape, int64_t expert_count, v1::Tensor* experts) {
  const size_t index_bytes = reader_.PickOneOf({4, 8});
  FillTensor(index_bytes == 8 ? Dtype::kI64 : Dtype::kI32, shape, experts);
  std::string indices(experts->data().size(), '\0');
  const bool has_skipped_experts = reader_.NextOneIn(4);
  for (size_t i = 0; i < indices.size(); i += index_bytes) {
    indices[i] = static_cast<char>(reader_.NextBelow(std::clamp<int64_t>(expert_count, 1, 100)));
    if (has_skipped_experts && indices[i] == 0) {
      std::fill_n(&indices[i], std::min(index_bytes, indices.size() - i), '\xFF');
    }
  }
  if (!reader_.NextOneIn(8)) experts->set_data(indices);
}

int64_t RequestGenerator::FillTensor(Dtype dtype, const Shape& shape, v1::Tensor* tensor) {
  wire::WriteSpec(dtype, shape, tensor);
  tensor->set_dtype(MaybeMutate(ToString(dtype)));
  tensor->set_data(MakePayload(CountElementsOrZero(shape) * GetDtypeInfo(dtype).bytes,
                               tensor->mutable_data_place()));
  return CountElementsOrZero(shape);
}

int64_t RequestGenerator::FillWeights(const Shape& shape, bool allow_slices,
                                      v1::QuantizedTensor* tensor) {
  tensor->set_format(MaybeMutate(reader_.PickFrom(kFormats).name));
  tensor->mutable_shape()->Assign(shape.begin(), shape.end());
  MaybeSetBlock(*tensor);
  const absl::StatusOr<Layout> layout = wire::ReadLayout(*tensor);
  if (!layout.ok()) return 0;
  const auto make_plane = [&](int64_t byte_count, v1::Place* slice) {
    return MakePayload(byte_count,
                       allow_slices || reader_.NextOneIn(kMutationOdds) ? slice : nullptr);
  };
  tensor->set_data(make_plane(layout->code_bytes(), tensor->mutable_data_place()));
  tensor->set_scales(make_plane(layout->scale_bytes(), tensor->mutable_scales_place()));
  tensor->set_global_scale(
      make_plane(layout->global_scale_bytes(), tensor->mutable_global_scale_place()));
  return CountElementsOrZero(shape);
}

v1::QuantizeRequest RequestGenerator::MakeQuantizeRequest() {
  v1::QuantizeRequest request;
  const Shape shape = MakeShape(1, 3);
  FillTensor(PickFloatDtype(), shape, request.mutable_input());
  request.set_format(MaybeMutate(reader_.PickFrom(kFormats).name));
  MaybeSetBlock(request);
  MaybeSetOrigin(request);
  if (reader_.NextOneIn(3)) request.set_rule(MaybeMutate(reader_.PickFrom(kRuleNames)));
  if (reader_.NextOneIn(8)) request.set_target(MakeFloat());
  request.set_scales_only(reader_.NextOneIn(8));
  const auto layout = Layout::Create(request.format(), shape, wire::ReadBlock(request));
  if (!layout.ok()) return request;
  if (reader_.NextOneIn(4)) {
    request.set_scales(MakePayload(layout->scale_bytes(), request.mutable_scales_place()));
  }
  if (reader_.NextOneIn(layout->format().has_global_scale() ? 2 : kMutationOdds)) {
    request.set_global_scale(
        MakePayload(layout->global_scale_bytes(), request.mutable_global_scale_place()));
  }
  MaybeSetSlice(layout->code_bytes(), request.mutable_output_data_place());
  MaybeSetSlice(layout->scale_bytes(), request.mutable_output_scales_place());
  MaybeSetSlice(layout->global_scale_bytes(), request.mutable_output_global_scale_place());
  return request;
}

v1::DequantizeRequest RequestGenerator::MakeDequantizeRequest() {
  v1::DequantizeRequest request;
  const int64_t element_count = FillWeights(MakeShape(1, 3), true, request.mutable_input());
  const Dtype dtype = PickFloatDtype();
  request.set_dtype(MaybeMutate(ToString(dtype)));
  MaybeSetOrigin(request);
  MaybeSetSlice(element_count * GetDtypeInfo(dtype).bytes, request.mutable_output_place());
  return request;
}

v1::CastRequest RequestGenerator::MakeCastRequest() {
  v1::CastRequest request;
  const auto input_dtype = static_cast<Dtype>(reader_.NextBelow(kDtypes.size()));
  const auto output_dtype = static_cast<Dtype>(reader_.NextBelow(kDtypes.size()));
  const int64_t element_count = FillTensor(input_dtype, MakeShape(0, 2), request.mutable_input());
  request.set_dtype(MaybeMutate(ToString(output_dtype)));
  request.set_overflow(MaybeMutate(reader_.PickFrom(kOverflowNames)));
  request.set_bitcast(reader_.NextOneIn(8));
  MaybeSetOrigin(request);
  MaybeSetSlice(element_count * GetDtypeInfo(output_dtype).bytes, request.mutable_output_place());
  return request;
}

v1::PlanarLinearRequest RequestGenerator::MakeLinearRequest(const v1::Bank& bank) {
  v1::PlanarLinearRequest request;
  Shape weights(bank.shape().begin(), bank.shape().end());
  if (bank.id().empty()) {
    weights = MakeShape(2, 3);
    FillWeights(weights, true, request.mutable_weights());
  } else {
    request.set_bank(MaybeMutate(bank.id().c_str()));
  }
  if (weights.size() < 2) return request;
  const int64_t rows = MaybeMutate(reader_.PickOneOf<int64_t>({1, 2, 7, 40, 0}));
  const int64_t top_k = weights.size() == 3 ? MaybeMutate(1 + reader_.NextBelow(3)) : 1;
  const Dtype dtype = PickFloatDtype();
  FillTensor(PickFloatDtype(), {rows, MaybeMutate(weights.back())}, request.mutable_activations());
  request.set_dtype(MaybeMutate(ToString(dtype)));
  if (reader_.NextOneIn(3)) {
    FillTensor(PickFloatDtype(), {weights.begin(), weights.end() - 1}, request.mutable_bias());
  }
  if ((weights.size() == 3) != reader_.NextOneIn(kMutationOdds)) {
    FillExperts({rows, top_k}, weights[0], request.mutable_experts());
  }
  MaybeSetSlice(
      CountElementsOrZero({rows, top_k, weights[weights.size() - 2]}) * GetDtypeInfo(dtype).bytes,
      request.mutable_output_place());
  return request;
}

v1::MlpRequest RequestGenerator::MakeMlpRequest(
    absl::FunctionRef<std::string(const v1::LoadBankRequest&)> load_bank) {
  v1::MlpRequest request;
  const int64_t expert_count = reader_.PickOneOf({0, 1, 3});
  const int64_t cols = reader_.PickOneOf({32, 64});
  const int64_t hidden_cols = reader_.PickOneOf({32, 96});
  const auto fill_projection = [&](Shape shape, v1::BankReference* reference, auto get_bias) {
    if (expert_count > 0) shape.insert(shape.begin(), expert_count);
    shape.front() = MaybeMutate(shape.front());
    v1::LoadBankRequest upload;
    FillWeights(shape, false, upload.mutable_weights());
    reference->set_id(load_bank(upload));
    if (!reader_.NextOneIn(3)) return;
    shape.pop_back();
    v1::Bias& bias = *(request.*get_bias)();
    FillTensor(PickFloatDtype(), shape, bias.mutable_tensor());
    if (reader_.NextOneIn(2)) return;
    upload.Clear();
    upload.mutable_weights()->set_format(bias.tensor().dtype());
    *upload.mutable_weights()->mutable_shape() = bias.tensor().shape();
    upload.mutable_weights()->set_data(bias.tensor().data());
    bias.mutable_bank()->set_id(load_bank(upload));
  };
  using Request = v1::MlpRequest;
  if (reader_.NextOneIn(2)) {
    fill_projection({2 * hidden_cols, cols}, request.mutable_gate_up(),
                    &Request::mutable_gate_up_bias);
    request.set_interleaved(reader_.NextOneIn(2));
  } else {
    fill_projection({hidden_cols, cols}, request.mutable_up(), &Request::mutable_up_bias);
  }
  if (reader_.NextOneIn(request.has_up() ? 2 : kMutationOdds)) {
    fill_projection({hidden_cols, cols}, request.mutable_gate(), &Request::mutable_gate_bias);
  }
  const int64_t output_cols = reader_.PickOneOf({1, 17, 32});
  fill_projection({output_cols, hidden_cols}, request.mutable_down(), &Request::mutable_down_bias);

  const int64_t rows = MaybeMutate(reader_.PickOneOf<int64_t>({1, 2, 7, 40, 0}));
  FillTensor(PickFloatDtype(), {rows, MaybeMutate(cols)}, request.mutable_activations());
  if ((expert_count > 0) != reader_.NextOneIn(kMutationOdds)) {
    const Shape shape = {rows, MaybeMutate(reader_.NextBelow(4))};
    FillExperts(shape, expert_count, request.mutable_experts());
    if (reader_.NextOneIn(2))
      FillTensor(PickFloatDtype(), shape, request.mutable_routing_weights());
  }
  request.set_activation(
      MaybeMutate(reader_.PickOneOf({"", "silu", "gelu", "gelu_tanh", "relu2"})));
  if (reader_.NextOneIn(8)) request.set_alpha(MakeFloat());
  if (reader_.NextOneIn(8)) request.set_up_offset(MakeFloat());
  if (reader_.NextOneIn(8)) request.set_limit(MakeFloat());
  const Dtype dtype = PickFloatDtype();
  request.set_dtype(MaybeMutate(ToString(dtype)));
  MaybeSetSlice(CountElementsOrZero({rows, output_cols}) * GetDtypeInfo(dtype).bytes,
                request.mutable_output_place());
  return request;
}

v1::QuantizeRequest RequestGenerator::MakeCalibratedRequest(
    absl::FunctionRef<std::string(const v1::LoadHessianRequest&)> load_hessian) {
  v1::QuantizeRequest request = MakeQuantizeRequest();
  request.set_rule(MaybeMutate("calibrated"));
  const int64_t cols =
      MaybeMutate(request.input().shape().empty() ? 0 : *request.input().shape().rbegin());
  if (cols < 0 || cols > 64 || reader_.NextOneIn(4)) {
    FillTensor(Dtype::kF32, {cols}, request.mutable_hessian_diagonal());
    return request;
  }
  v1::LoadHessianRequest upload;
  upload.set_cols(MaybeMutate(cols));
  upload.set_format(request.format());
  if (reader_.NextOneIn(8)) upload.set_damping(MakeFloat());
  upload.set_data(MakeBytes(cols * cols * 4));  // A constant matrix is symmetric.
  request.set_hessian(load_hessian(upload));
  return request;
}

std::vector<v1::LoadBankRequest> RequestGenerator::MakeUploadRequests() {
  std::vector<v1::LoadBankRequest> parts(1);
  FillWeights(MakeShape(2, 3), false, parts[0].mutable_weights());
  parts[0].set_id(MaybeMutate(""));
  if (reader_.NextOneIn(8)) {
    v1::UploadShare& share = *parts[0].mutable_share();
    share.set_upload_id(MaybeMutate("upload"));
    share.set_count(static_cast<int32_t>(MaybeMutate(reader_.PickOneOf<int64_t>({1, 2}))));
    share.set_index(static_cast<int32_t>(MaybeMutate(reader_.PickOneOf<int64_t>({0, 0, 1}))));
  }
  while (parts.size() < 4 && reader_.NextOneIn(2)) {
    v1::LoadBankRequest next_part;
    v1::QuantizedTensor& last_weights = *parts.back().mutable_weights();
    const size_t split_offset = reader_.NextBelow(last_weights.data().size() + 1);
    next_part.mutable_weights()->set_format(MaybeMutate(""));
    next_part.mutable_weights()->set_data(
        last_weights.data().Subcord(split_offset, last_weights.data().size()));
    last_weights.set_data(last_weights.data().Subcord(0, split_offset));
    parts.push_back(std::move(next_part));
  }
  return parts;
}

}  // namespace narrowcast

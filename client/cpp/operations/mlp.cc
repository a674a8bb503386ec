// Mlp. Each output row is independent, so the result does not depend on the tiling.
#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "client/cpp/operations/arguments.h"
#include "client/cpp/operations/bank_state.h"
#include "client/cpp/operations/wide_linear.h"
#include "narrowcast/mlp_plan.h"
#include "narrowcast/names.h"
#include "narrowcast/wire/messages.h"

namespace narrowcast {
namespace client {
namespace {

// Where the bank and the bias of one projection are in each representation of a call.
struct ProjectionFields {
  std::string_view bias_name;
  std::optional<RemoteBank> RemoteMlp::* bank;
  std::optional<MlpBias> RemoteMlp::* bias;
  const Layout* MlpLayouts::* layout;
  std::optional<TensorSpec> MlpSettings::* bias_spec;
  v1::BankReference* (v1::MlpRequest::*mutable_bank)();
  v1::Bias* (v1::MlpRequest::*mutable_bias)();
};

constexpr std::array<ProjectionFields, 4> kProjectionFields = {{
    {"gate_up_bias", &RemoteMlp::gate_up, &RemoteMlp::gate_up_bias, &MlpLayouts::gate_up,
     &MlpSettings::gate_up_bias, &v1::MlpRequest::mutable_gate_up,
     &v1::MlpRequest::mutable_gate_up_bias},
    {"gate_bias", &RemoteMlp::gate, &RemoteMlp::gate_bias, &MlpLayouts::gate,
     &MlpSettings::gate_bias, &v1::MlpRequest::mutable_gate, &v1::MlpRequest::mutable_gate_bias},
    {"up_bias", &RemoteMlp::up, &RemoteMlp::up_bias, &MlpLayouts::up, &MlpSettings::up_bias,
     &v1::MlpRequest::mutable_up, &v1::MlpRequest::mutable_up_bias},
    {"down_bias", &RemoteMlp::down, &RemoteMlp::down_bias, &MlpLayouts::down,
     &MlpSettings::down_bias, &v1::MlpRequest::mutable_down, &v1::MlpRequest::mutable_down_bias},
}};

// Returns an empty view unless `bias` is sent with each request.
ByteView GetInlineBias(const std::optional<MlpBias>& bias) {
  const TensorView* tensor = bias ? std::get_if<TensorView>(&*bias) : nullptr;
  return tensor ? tensor->data : ByteView();
}

absl::StatusOr<MlpPlan> MakeMlpPlan(const TensorView& activations, const RemoteMlp& weights,
                                    const MlpOptions& options) {
  NC_ASSIGN_OR_RETURN(const TensorSpec input, MakeSpec(activations, "activations"));
  MlpLayouts layouts;
  MlpSettings settings{.activation = options.activation,
                       .alpha = options.alpha,
                       .up_offset = options.up_offset,
                       .limit = options.limit,
                       .interleaved = weights.interleaved,
                       .output = options.dtype};
  for (const ProjectionFields& fields : kProjectionFields) {
    if (const auto& bank = weights.*fields.bank) layouts.*fields.layout = &bank->layout();
    const std::optional<MlpBias>& bias = weights.*fields.bias;
    if (!bias) continue;
    if (const auto* tensor = std::get_if<TensorView>(&*bias)) {
      NC_ASSIGN_OR_RETURN(settings.*fields.bias_spec, MakeSpec(*tensor, fields.bias_name));
    } else {
      settings.*fields.bias_spec = std::get<RemoteBias>(*bias).spec();
    }
  }
  if (options.experts) {
    NC_ASSIGN_OR_RETURN(settings.experts, MakeSpec(*options.experts, "experts"));
    settings.expert_data = options.experts->data.data();
  }
  if (options.routing_weights) {
    NC_ASSIGN_OR_RETURN(settings.routing_weights,
                        MakeSpec(*options.routing_weights, "routing_weights"));
  }
  return PlanMlp(input, layouts, settings);
}

// The elements of its tiling are rows.
class MlpOperation : public TypedOperation<v1::MlpRequest, v1::MlpResponse> {
 public:
  MlpOperation(Connection& connection, const MlpPlan& plan, const TensorView& activations,
               const RemoteMlp& weights, const MlpOptions& options, ByteSpan output)
      : connection_(connection),
        plan_(plan),
        activations_(activations),
        weights_(weights),
        options_(options),
        output_(output) {}

  absl::Status Run() {
    std::vector<BankState*> banks;
    for (const ProjectionFields& fields : kProjectionFields) {
      if (const auto& bank = weights_.*fields.bank) banks.push_back(&bank->state());
    }
    int64_t bias_bytes = 0;
    for (const ProjectionFields& fields : kProjectionFields) {
      const std::optional<MlpBias>& bias = weights_.*fields.bias;
      bias_bytes += std::ssize(GetInlineBias(bias));
      const auto* resident = bias ? std::get_if<RemoteBias>(&*bias) : nullptr;
      if (resident) banks.push_back(&resident->state());
    }
    const int64_t max_message_bytes = connection_.info.max_message_bytes;
    if (bias_bytes > max_message_bytes / 2) {
      return absl::ResourceExhaustedError(
          absl::StrFormat("the biases have %d bytes, but only %d fit in a request; make them "
                          "resident with LoadBias",
                          bias_bytes, max_message_bytes / 2));
    }
    context = BindBanks(connection_, banks, connection_.ComputeDeadline(options_.timeout));
    const ByteView experts = options_.experts ? options_.experts->data : ByteView();
    const ByteView routing = options_.routing_weights ? options_.routing_weights->data : ByteView();
    input_row_bytes_ = GetRowBytes(activations_.data) + GetRowBytes(experts) + GetRowBytes(routing);
    min_message_bytes_ =
        std::max(kOtherFieldBytes + bias_bytes + input_row_bytes_, GetRowBytes(output_));
    if (min_message_bytes_ > max_message_bytes) oversized_chunk_bytes = 2 * min_message_bytes_;
    return connection_.dispatcher.RunTransfer(
        *this,
        {activations_.data, experts, routing, GetInlineBias(weights_.gate_up_bias),
         GetInlineBias(weights_.gate_bias), GetInlineBias(weights_.up_bias),
         GetInlineBias(weights_.down_bias)},
        {output_});
  }

 private:
  int64_t GetRowBytes(ByteView tensor) const {
    return std::ssize(tensor) / std::max<int64_t>(plan_.rows, 1);
  }

  absl::Status CheckInlinePayloads(const absl::Status& shared_error) override {
    if (oversized_chunk_bytes == 0) return absl::OkStatus();
    NC_RETURN_IF_ERROR(shared_error);
    return absl::ResourceExhaustedError(absl::StrFormat(
        "one row needs a message of %d bytes, but the limit is %d; raise the server's "
        "--max-message",
        min_message_bytes_, connection_.info.max_message_bytes));
  }

  void Start(int64_t chunk_bytes) override {
    // The server reads the weights once for each chunk, so chunks are as large as is allowed.
    if (chunk_bytes == connection_.chunk_bytes && connection_.options.piece_bytes == 0) {
      chunk_bytes = connection_.info.max_message_bytes / 4;
    }
    int64_t rows = chunk_bytes / std::max<int64_t>(input_row_bytes_ + GetRowBytes(output_), 1);
    // The server copies the expert indices, so they must fit a message even in shared memory.
    if (!plan_.experts.empty()) {
      rows = std::min(rows, connection_.chunk_bytes / (plan_.top_k * int64_t{sizeof(int64_t)}));
    }
    tiling = {{1, plan_.rows, 1, {1, 1}}, std::max<int64_t>(rows, 1)};
    can_use_stream = tiling.size() == 1;
  }

  void BuildRequest(const Tile& tile, ChunkBuffers& buffers, v1::MlpRequest& request) override {
    const auto add_rows = [&](const TensorView& tensor, v1::Tensor* message) {
      wire::WriteSpec(
          tensor.dtype,
          tiling.size() == 1 ? tensor.shape : Shape{tile.grid.rows, tensor.shape.back()}, message);
      message->set_data(buffers.AddInput(tensor.data,
                                         tile.GetElementRange(GetRowBytes(tensor.data)),
                                         message->mutable_data_place()));
    };
    buffers.AddOutput(output_, tile.GetElementRange(GetRowBytes(output_)),
                      request.mutable_output_place());
    add_rows(activations_, request.mutable_activations());
    if (options_.experts) add_rows(*options_.experts, request.mutable_experts());
    if (options_.routing_weights) {
      add_rows(*options_.routing_weights, request.mutable_routing_weights());
    }
    for (const ProjectionFields& fields : kProjectionFields) {
      if (const auto& bank = weights_.*fields.bank) {
        bank->state().WriteReference((request.*fields.mutable_bank)());
      }
      if (const auto& bias = weights_.*fields.bias) {
        AddBias(*bias, buffers, (request.*fields.mutable_bias)());
      }
    }
    request.set_activation(options_.activation);
    request.set_interleaved(weights_.interleaved);
    if (options_.alpha) request.set_alpha(*options_.alpha);
    if (options_.up_offset) request.set_up_offset(*options_.up_offset);
    if (options_.limit) request.set_limit(*options_.limit);
    if (options_.dtype) request.set_dtype(ToString(*options_.dtype));
  }

  static void AddBias(const MlpBias& bias, ChunkBuffers& buffers, v1::Bias* message) {
    if (const auto* resident = std::get_if<RemoteBias>(&bias)) {
      return resident->state().WriteReference(message->mutable_bank());
    }
    const auto& values = std::get<TensorView>(bias);
    v1::Tensor* tensor = message->mutable_tensor();
    wire::WriteSpec(values.dtype, values.shape, tensor);
    tensor->set_data(buffers.AddInput(values.data, tensor->mutable_data_place()));
  }

  Connection& connection_;
  const MlpPlan& plan_;
  const TensorView& activations_;
  const RemoteMlp& weights_;
  const MlpOptions& options_;
  const ByteSpan output_;
  int64_t input_row_bytes_ = 0;    // The sum over the activations, experts and routing weights.
  int64_t min_message_bytes_ = 0;  // The larger of the request and the response for one row.
};

}  // namespace
}  // namespace client

absl::StatusOr<Tensor> Client::Mlp(const TensorView& activations, const RemoteMlp& weights,
                                   const MlpOptions& options) const {
  NC_ASSIGN_OR_RETURN(const MlpPlan plan, client::MakeMlpPlan(activations, weights, options));
  NC_ASSIGN_OR_RETURN(Tensor result, client::AllocateTensor(plan.output));
  client::MlpOperation operation(*connection_, plan, activations, weights, options,
                                 absl::MakeSpan(result.data));
  NC_RETURN_IF_ERROR(operation.Run());
  return result;
}

absl::Status Client::MlpInto(const TensorView& activations, const RemoteMlp& weights,
                             ByteSpan output, const MlpOptions& options) const {
  NC_ASSIGN_OR_RETURN(const MlpPlan plan, client::MakeMlpPlan(activations, weights, options));
  NC_RETURN_IF_ERROR(plan.output.CheckBytes(output.size(), "output"));
  return client::MlpOperation(*connection_, plan, activations, weights, options, output).Run();
}

}  // namespace narrowcast

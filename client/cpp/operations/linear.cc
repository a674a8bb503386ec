// PlanarLinear. Each output row is independent, so the result does not depend on the tiling.
#include <algorithm>
#include <optional>

#include "client/cpp/operations/arguments.h"
#include "client/cpp/operations/bank_state.h"
#include "client/cpp/operations/wide_linear.h"
#include "narrowcast/names.h"
#include "narrowcast/plan.h"
#include "narrowcast/wire/messages.h"

namespace narrowcast {
namespace client {
namespace {

absl::StatusOr<Layout> GetWeightLayout(const Weights& weights) {
  if (const auto* bank = std::get_if<RemoteBank>(&weights)) return bank->layout();
  return MakeLayout(std::get<QuantizedView>(weights));
}

absl::StatusOr<LinearPlan> MakePlan(const TensorView& activations, const Layout& weights,
                                    const LinearOptions& options) {
  NC_ASSIGN_OR_RETURN(const TensorSpec input, MakeSpec(activations, "activations"));
  LinearSettings settings{.output = options.dtype};
  if (options.bias) {
    NC_ASSIGN_OR_RETURN(settings.bias, MakeSpec(*options.bias, "bias"));
  }
  if (options.experts) {
    NC_ASSIGN_OR_RETURN(settings.experts, MakeSpec(*options.experts, "experts"));
    settings.expert_data = options.experts->data.data();
  }
  return PlanLinear(input, weights, settings);
}

// The elements of its tiling are output rows, `top_k` for each row of activations.
class LinearOperation : public TypedOperation<v1::PlanarLinearRequest, v1::PlanarLinearResponse> {
 public:
  LinearOperation(Connection& connection, const LinearPlan& plan, const Layout& layout,
                  const TensorView& activations, const Weights& weights,
                  const LinearOptions& options)
      : connection_(connection),
        plan_(plan),
        layout_(layout),
        activations_(activations),
        options_(options) {
    const auto* remote_bank = std::get_if<RemoteBank>(&weights);
    if (remote_bank) bank_ = &remote_bank->state();
    if (!remote_bank) weights_ = std::get<QuantizedView>(weights);
  }

  absl::Status Run(const Client& client, ByteSpan output) {
    output_ = output;
    context.deadline = connection_.ComputeDeadline(options_.timeout);
    const ByteView bias = options_.bias ? options_.bias->data : ByteView();
    const ByteView experts = options_.experts ? options_.experts->data : ByteView();
    // Every request contains the entire bias in addition to its rows.
    request_bytes_ = kOtherFieldBytes + std::ssize(bias) +
                     std::min(std::ssize(activations_.data),
                              std::max(connection_.chunk_bytes, input_row_bytes_));
    response_bytes_ = std::min(std::ssize(output), output_row_bytes_);
    if (std::max(request_bytes_, response_bytes_) > connection_.info.max_message_bytes) {
      oversized_chunk_bytes = request_bytes_ + response_bytes_;
    }
    absl::Status status = connection_.dispatcher.RunTransfer(
        *this,
        {activations_.data, bias, experts, weights_.data, weights_.scales, weights_.global_scale},
        {output});
    if (!needs_slices_) return status;
    const std::optional<Planes> planes = bank_ ? bank_->planes() : GetInlinePlanes();
    if (!planes) return status;
    const std::string_view affinity = bank_ ? bank_->affinity() : std::string_view();
    const WideLinear call{client,       plan_,    layout_,          *planes,
                          activations_, options_, context.deadline, affinity};
    return call.CanSlice() ? call.MultiplyInSlices(output) : status;
  }

 private:
  Planes GetInlinePlanes() const {
    return {weights_.data.data(), weights_.scales.data(), weights_.global_scale.data()};
  }

  absl::Status CheckInlinePayloads(const absl::Status& shared_error) override {
    if (oversized_chunk_bytes == 0) return absl::OkStatus();
    needs_slices_ = true;
    if (!shared_error.ok()) return shared_error;
    return absl::ResourceExhaustedError(absl::StrFormat(
        "one row and the bias need a message of %d bytes, but the limit is %d; raise the server's "
        "--max-message, or pass a QuantizedView or a bank from Load, whose weights the client can "
        "divide",
        std::max(request_bytes_, response_bytes_), connection_.info.max_message_bytes));
  }

  void Start(int64_t chunk_bytes) override {
    const int64_t expert_bytes = plan_.experts.empty() ? 0 : sizeof(int64_t);
    int64_t rows = chunk_bytes / (output_row_bytes_ + expert_bytes +
                                  CeilDiv(input_row_bytes_, std::max<int64_t>(plan_.top_k, 1)));
    // The server copies the expert indices, so they must fit a message even in shared memory.
    if (expert_bytes != 0) rows = std::min(rows, connection_.chunk_bytes / expert_bytes);
    tiling = {{1, plan_.rows, plan_.top_k, {1, 1}}, std::max<int64_t>(rows, 1)};

    if (temporary_bank_) bank_ = nullptr;  // It was created for the tiling before a fallback.
    can_use_stream = bank_ && tiling.size() == 1;
    const int64_t max_weight_bytes =
        std::min(connection_.chunk_bytes, connection_.info.max_message_bytes - request_bytes_);
    if (!bank_ && (tiling.size() > 1 || layout_.bytes() > max_weight_bytes)) {
      bank_ = &temporary_bank_.emplace(layout_, GetInlinePlanes());
    }
    const absl::Time deadline = context.deadline;
    context = bank_ ? BindBanks(connection_, {&bank_, 1}, deadline) : CallContext{deadline};
  }

  void BuildRequest(const Tile& tile, ChunkBuffers& buffers,
                    v1::PlanarLinearRequest& request) override {
    const auto add_tensor = [&](const TensorView& tensor, const Shape& chunk_shape,
                                const StridedRange& range, v1::Tensor* message) {
      wire::WriteSpec(tensor.dtype, tiling.size() == 1 ? tensor.shape : chunk_shape, message);
      message->set_data(buffers.AddInput(tensor.data, range, message->mutable_data_place()));
    };
    buffers.AddOutput(output_, tile.GetElementRange(output_row_bytes_),
                      request.mutable_output_place());
    add_tensor(activations_, {tile.grid.rows, layout_.grid().cols},
               {tile.row * input_row_bytes_, tile.grid.rows, input_row_bytes_, input_row_bytes_},
               request.mutable_activations());
    if (const auto& experts = options_.experts) {
      add_tensor(*experts, {tile.grid.rows, tile.grid.cols},
                 tile.GetElementRange(GetDtypeInfo(experts->dtype).bytes),
                 request.mutable_experts());
    }
    if (const auto& bias = options_.bias) {
      const int64_t bytes = std::ssize(bias->data);
      add_tensor(*bias, bias->shape, {0, 1, bytes, bytes}, request.mutable_bias());
    }
    if (options_.dtype) request.set_dtype(ToString(*options_.dtype));
    if (bank_ && !bank_->name().empty()) {
      request.set_expected_bank_id(bank_->id());
      return request.set_name(bank_->name());
    }
    if (bank_) return request.set_bank(bank_->id());
    v1::QuantizedTensor* weights = request.mutable_weights();
    wire::WriteLayout(layout_, weights);
    weights->set_data(buffers.AddInput(weights_.data, weights->mutable_data_place()));
    weights->set_scales(buffers.AddInput(weights_.scales, weights->mutable_scales_place()));
    weights->set_global_scale(
        buffers.AddInput(weights_.global_scale, weights->mutable_global_scale_place()));
  }

  Connection& connection_;
  const LinearPlan& plan_;
  const Layout& layout_;
  const TensorView& activations_;
  const LinearOptions& options_;
  const int64_t input_row_bytes_ = layout_.grid().cols * GetDtypeInfo(plan_.input).bytes;
  const int64_t output_row_bytes_ = layout_.grid().rows * GetDtypeInfo(plan_.output.dtype()).bytes;
  int64_t request_bytes_ = 0;   // The size of an inline request without its weights.
  int64_t response_bytes_ = 0;  // The payload of the smallest response.
  bool needs_slices_ = false;   // Whether neither shared memory nor a message can carry a row.
  ByteSpan output_;
  QuantizedView weights_;      // Empty for a RemoteBank.
  BankState* bank_ = nullptr;  // Null if the request contains `weights_`.
  std::optional<BankState> temporary_bank_;
};

}  // namespace
}  // namespace client

absl::StatusOr<Tensor> Client::Linear(const TensorView& activations, const Weights& weights,
                                      const LinearOptions& options) const {
  NC_ASSIGN_OR_RETURN(const Layout layout, client::GetWeightLayout(weights));
  NC_ASSIGN_OR_RETURN(const LinearPlan plan, client::MakePlan(activations, layout, options));
  NC_ASSIGN_OR_RETURN(Tensor result, client::AllocateTensor(plan.output));
  client::LinearOperation operation(*connection_, plan, layout, activations, weights, options);
  NC_RETURN_IF_ERROR(operation.Run(*this, absl::MakeSpan(result.data)));
  return result;
}

absl::Status Client::LinearInto(const TensorView& activations, const Weights& weights,
                                ByteSpan output, const LinearOptions& options) const {
  NC_ASSIGN_OR_RETURN(const Layout layout, client::GetWeightLayout(weights));
  NC_ASSIGN_OR_RETURN(const LinearPlan plan, client::MakePlan(activations, layout, options));
  NC_RETURN_IF_ERROR(plan.output.CheckBytes(output.size(), "output"));
  client::LinearOperation operation(*connection_, plan, layout, activations, weights, options);
  return operation.Run(*this, output);
}

}  // namespace narrowcast

// Loading and dropping the Hessians of the rule "calibrated".
#include <utility>

#include "client/cpp/operations/arguments.h"
#include "client/cpp/operations/bank_state.h"
#include "client/cpp/operations/hessian_state.h"
#include "client/cpp/transport/upload.h"

namespace narrowcast {
namespace client {

absl::Status HessianState::Load(Connection& connection, absl::Time deadline) {
  v1::LoadHessianResponse response;
  NC_RETURN_IF_ERROR(UploadMatrix(connection, {deadline, routing_key_}, response));
  description_ = response.hessian();
  return absl::OkStatus();
}

CallContext HessianState::MakeCallContext(Connection& connection, absl::Time deadline) {
  const auto reload = [this, &connection](const CallContext& context) {
    v1::GetHessianRequest request;
    request.set_id(description_.id());
    v1::GetHessianResponse response;
    return UploadUnlessResident(connection, context, upload_mutex_, request, response,
                                [&](absl::Duration /*round_trip_time*/) {
                                  v1::LoadHessianResponse load_response;
                                  return UploadMatrix(connection, context, load_response);
                                });
  };
  return {deadline, routing_key_, reload};
}

absl::Status HessianState::UploadMatrix(Connection& connection, const CallContext& context,
                                        v1::LoadHessianResponse& response) const {
  const int64_t chunk_bytes = connection.chunk_bytes;
  const auto build_request = [&](int64_t index, ExternalCordTracker& cords, Message& message) {
    auto& request = static_cast<v1::LoadHessianRequest&>(message);
    if (index == 0) {
      request.set_cols(plan_.cols);
      request.set_format(format_);
      request.set_damping(plan_.damping);
      request.set_id(description_.id());
    }
    request.set_data(cords.WrapAsCord(ByteView(matrix_).subspan(index * chunk_bytes, chunk_bytes)));
  };
  const Upload upload{v1::LoadHessianRequest::default_instance(),
                      CeilDiv(plan_.bytes(), chunk_bytes), build_request};
  return upload.Send(connection.channel, context, response);
}

}  // namespace client

const std::string& RemoteHessian::id() const { return state_->description().id(); }
int64_t RemoteHessian::cols() const { return state_->plan().cols; }
const std::string& RemoteHessian::fallback() const { return state_->description().fallback(); }

absl::StatusOr<RemoteHessian> Client::LoadHessian(Tensor matrix, std::string_view format,
                                                  const HessianOptions& options) const {
  NC_ASSIGN_OR_RETURN(const TensorSpec spec, client::MakeSpec(matrix, "hessian"));
  NC_ASSIGN_OR_RETURN(const HessianPlan plan, PlanHessian(spec, format, options.damping));
  if (plan.is_diagonal) {
    return absl::InvalidArgumentError(
        absl::StrFormat("hessian needs the shape [cols, cols], got %s; pass a diagonal as "
                        "QuantizeOptions::hessian_diagonal",
                        FormatShape(spec.shape())));
  }
  auto state = std::make_shared<client::HessianState>(plan, format, std::move(matrix.data));
  NC_RETURN_IF_ERROR(state->Load(*connection_, connection_->ComputeDeadline(options.timeout)));
  return RemoteHessian(std::move(state));
}

absl::Status Client::DropHessian(const RemoteHessian& hessian, Timeout timeout) const {
  client::CallContext context =
      hessian.state().MakeCallContext(*connection_, connection_->ComputeDeadline(timeout));
  context.reload = nullptr;
  v1::DropHessianRequest request;
  request.set_id(hessian.id());
  v1::DropHessianResponse response;
  return connection_->pipeline.CallMethod(context, request, response);
}

}  // namespace narrowcast

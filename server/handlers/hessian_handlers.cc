// The handlers of LoadHessian, GetHessian and DropHessian.
#include "server/handlers/hessian_handlers.h"

#include <memory>
#include <optional>
#include <utility>

#include "absl/strings/str_format.h"
#include "narrowcast/cancellation_scope.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"
#include "narrowcast/wire/bank_id.h"
#include "narrowcast/wire/messages.h"

namespace narrowcast::server {
namespace {

void WriteHessian(const ResidentBank& resident, v1::Hessian* message) {
  const FactoredHessian& hessian = *resident.hessian();
  message->set_id(resident.id);
  message->set_cols(hessian.plan().cols);
  message->set_group_cols(hessian.plan().group_cols);
  message->set_resident_bytes(resident.bytes);
  message->set_fallback(ToString(hessian.fallback()));
}

// Assembles and factors the matrix in work memory, and then moves it to the store without a copy.
class HessianUploadHandler : public TypedHandler<v1::LoadHessianRequest, v1::LoadHessianResponse> {
 public:
  using TypedHandler::TypedHandler;

  absl::StatusOr<WorkItem> ValidateRequest(const Caller& /*caller*/) override {
    if (!plan_) {
      NC_RETURN_IF_ERROR(StartUpload());
    } else if (request_.cols() != 0 || !request_.format().empty() || request_.has_damping() ||
               !request_.id().empty()) {
      return absl::InvalidArgumentError(
          "cols, format, damping and id may be set only in the first part of an upload");
    }
    const int64_t offset = received_bytes_;
    received_bytes_ += static_cast<int64_t>(request_.data().size());
    if (received_bytes_ > plan_->bytes()) return MakeLengthError();
    const auto append_part = [this, offset]() -> absl::Status {
      if (!buffer_) {
        NC_ASSIGN_OR_RETURN(buffer_, HessianBuffer::Allocate(*plan_));
      }
      wire::CopyPayload(request_.data(), buffer_->data() + offset);
      return absl::OkStatus();
    };
    return WorkItem{resident_bytes_, WorkerTask{append_part}};
  }

  absl::StatusOr<WorkItem> FinishStream() override {
    if (!plan_) return absl::InvalidArgumentError("cols must be set, got an empty upload");
    if (received_bytes_ != plan_->bytes()) return MakeLengthError();
    return WorkItem{.reserved_bytes = resident_bytes_,
                    .task = WorkerTask{[this] { return StoreHessian(); }},
                    .is_cancellable = true};
  }

 private:
  absl::Status StartUpload() {
    NC_ASSIGN_OR_RETURN(
        const TensorSpec spec,
        TensorSpec::Create(Dtype::kF32, {request_.cols(), request_.cols()}, "hessian"));
    NC_RETURN_IF_ERROR(CheckElementCount(context_.options, spec.elements(), "hessian"));
    std::optional<float> damping;
    if (request_.has_damping()) damping = request_.damping();
    NC_ASSIGN_OR_RETURN(plan_, PlanHessian(spec, request_.format(), damping));
    expected_id_ = request_.id();
    resident_bytes_ = context_.solver.GetHessianBytes(*plan_);
    if (resident_bytes_ <= context_.hessians.capacity_bytes()) return absl::OkStatus();
    return absl::ResourceExhaustedError(
        absl::StrFormat("a Hessian of %d columns needs %d bytes, over the limit of %d; %s, or send "
                        "hessian_diagonal",
                        plan_->cols, resident_bytes_, context_.hessians.capacity_bytes(),
                        context_.is_cpu ? "raise --bank-memory" : "add host memory"));
  }

  absl::Status MakeLengthError() const {
    return absl::InvalidArgumentError(
        absl::StrFormat("data needs %d bytes for an f32 Hessian of %d columns, got %d",
                        plan_->bytes(), plan_->cols, received_bytes_));
  }

  absl::Status StoreHessian() {
    const std::string id = wire::ComputeHessianId(*plan_, buffer_->data());
    if (!expected_id_.empty() && expected_id_ != id) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "id must be the SHA-256 of the Hessian, %s; got %s", id, Quote(expected_id_)));
    }
    BankStore::Handle resident = context_.hessians.FindOrNull(id);
    if (!resident) {
      NC_ASSIGN_OR_RETURN(std::shared_ptr<const FactoredHessian> hessian,
                          context_.solver.Factor(*std::move(buffer_)));
      // The result of a cancelled factorization must not become resident.
      const std::atomic<bool>* is_cancelled = CancellationScope::flag();
      if (is_cancelled != nullptr && *is_cancelled) return absl::CancelledError();
      NC_ASSIGN_OR_RETURN(resident,
                          context_.hessians.Add(id, resident_bytes_, [&] { return hessian; }));
    }
    WriteHessian(*resident, response_.mutable_hessian());
    return absl::OkStatus();
  }

  std::optional<HessianPlan> plan_;
  std::string expected_id_;
  int64_t resident_bytes_ = 0;
  int64_t received_bytes_ = 0;
  std::optional<HessianBuffer> buffer_;
};

absl::StatusOr<WorkItem> GetHessian(const HandlerContext& context, v1::GetHessianRequest& request,
                                    v1::GetHessianResponse& response) {
  NC_ASSIGN_OR_RETURN(const BankStore::Handle resident, FindHessian(context, request.id()));
  WriteHessian(*resident, response.mutable_hessian());
  return WorkItem{};
}

absl::StatusOr<WorkItem> ValidateDropHessian(const HandlerContext& context,
                                             v1::DropHessianRequest& request,
                                             v1::DropHessianResponse& /*response*/) {
  NC_RETURN_IF_ERROR(FindHessian(context, request.id()).status());
  return WorkItem{.task = WorkerTask{[&] { return context.hessians.Drop(request.id()); }}};
}

}  // namespace

absl::StatusOr<BankStore::Handle> FindHessian(const HandlerContext& context,
                                              const std::string& id) {
  BankStore::Handle resident = context.hessians.FindOrNull(id);
  if (resident && resident->hessian()) return resident;
  return absl::NotFoundError(absl::StrFormat(
      "hessian %s is not resident on this server; load it with LoadHessian", Quote(id)));
}

std::unique_ptr<Handler> MakeLoadHessianHandler(const HandlerContext& context) {
  return std::make_unique<HessianUploadHandler>(context);
}

std::unique_ptr<Handler> MakeGetHessianHandler(const HandlerContext& context) {
  return MakeUnaryHandler(context, GetHessian);
}

std::unique_ptr<Handler> MakeDropHessianHandler(const HandlerContext& context) {
  return MakeUnaryHandler(context, ValidateDropHessian);
}

}  // namespace narrowcast::server

// The handlers of LoadBank, GetBank, ListBanks and DropBank.
#include <algorithm>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"
#include "narrowcast/wire/messages.h"
#include "server/handlers/handler.h"

namespace narrowcast::server {
namespace {

// A page of this many banks is far below the default 4 MiB receive limit of a gRPC client.
constexpr size_t kBanksPerPage = 1000;

void WriteBank(const ResidentBank& resident, v1::Bank* message) {
  message->set_id(resident.id);
  BankSpec(resident).Write(message);
  message->set_resident_bytes(resident.bytes);
}

// Assembles the uploaded parts in one buffer, which is work memory until the bank is repacked.
class BankUploadHandler : public TypedHandler<v1::LoadBankRequest, v1::LoadBankResponse> {
 public:
  using TypedHandler::TypedHandler;

  ~BankUploadHandler() override {
    if (is_shared_ && !are_other_shares_pending_) context_.uploads.Remove(*upload_);
  }

  absl::StatusOr<WorkItem> ValidateRequest(const Caller& caller) override {
    const v1::QuantizedTensor& part = request_.weights();
    if (wire::IsSet(part.data_place()) || wire::IsSet(part.scales_place()) ||
        wire::IsSet(part.global_scale_place())) {
      return absl::InvalidArgumentError(
          "LoadBank does not accept shared memory, got a Place; send the weights inline");
    }
    if (!upload_) {
      NC_RETURN_IF_ERROR(StartUpload(caller));
    } else if (!part.format().empty() || !part.shape().empty() || part.has_block() ||
               !request_.id().empty() || request_.has_share()) {
      return absl::InvalidArgumentError(
          "format, shape, block, id and share may be set only in the first part of an upload");
    }
    const PlaneSizes offsets = offsets_;
    offsets_.codes += static_cast<int64_t>(part.data().size());
    offsets_.scales += static_cast<int64_t>(part.scales().size());
    offsets_.global_scales += static_cast<int64_t>(part.global_scale().size());
    // Only an oversized plane is an error before the last part.
    NC_RETURN_IF_ERROR(CheckEndOffsets({std::max(offsets_.codes, ends_.codes),
                                        std::max(offsets_.scales, ends_.scales),
                                        std::max(offsets_.global_scales, ends_.global_scales)}));
    const auto append_part = [this, &part, offsets] {
      const MutablePlanes planes = upload_->GetPlanes();
      wire::CopyPayload(part.data(), planes.codes + offsets.codes);
      wire::CopyPayload(part.scales(), planes.scales + offsets.scales);
      wire::CopyPayload(part.global_scale(), planes.global_scales + offsets.global_scales);
      return absl::OkStatus();
    };
    return WorkItem{GetReservedBytes(), WorkerTask{append_part}};
  }

  absl::StatusOr<WorkItem> FinishStream() override {
    if (!upload_) return absl::InvalidArgumentError("weights must be set, got an empty upload");
    NC_RETURN_IF_ERROR(CheckEndOffsets(offsets_));
    are_other_shares_pending_ = !upload_->FinishShare();
    if (are_other_shares_pending_) return WorkItem{};
    return WorkItem{GetReservedBytes(), WorkerTask{[this] { return StoreBank(); }}};
  }

 private:
  absl::Status StartUpload(const Caller& caller) {
    NC_ASSIGN_OR_RETURN(BankSpec spec, BankSpec::Read(request_.weights()));
    const PlaneSizes sizes = spec.plane_sizes();
    // The first check prevents overflow in GetResidentBytes.
    NC_RETURN_IF_ERROR(context_.banks.CheckFits(sizes.codes));
    NC_RETURN_IF_ERROR(context_.banks.CheckFits(spec.GetResidentBytes(context_.backend)));
    NC_RETURN_IF_ERROR(CheckElementCount(context_.options, spec.element_count(), "weights"));
    if (!request_.has_share()) {
      upload_ = std::make_shared<Upload>(std::move(spec), request_.id(), 1);
      ends_ = sizes;
      return absl::OkStatus();
    }
    const v1::UploadShare& share = request_.share();
    NC_ASSIGN_OR_RETURN(
        upload_, context_.uploads.Join(share, std::move(spec), request_.id(), caller.client));
    is_shared_ = true;
    const auto get_start = [&](int64_t index) {
      return PlaneSizes{sizes.codes * index / share.count(), sizes.scales * index / share.count(),
                        sizes.global_scales * index / share.count()};
    };
    offsets_ = get_start(share.index());
    ends_ = get_start(share.index() + 1);
    return absl::OkStatus();
  }

  // The registry reserves the memory of a shared upload.
  int64_t GetReservedBytes() const {
    return is_shared_ ? 0 : upload_->spec().plane_sizes().total();
  }

  absl::Status CheckEndOffsets(const PlaneSizes& offsets) const {
    if (offsets == ends_) return absl::OkStatus();
    if (!is_shared_) return upload_->spec().CheckPlaneSizes(offsets);
    return absl::InvalidArgumentError(absl::StrFormat(
        "this share's data, scales and global_scale must end at the bytes %d, %d and %d of their "
        "planes, got %d, %d and %d",
        ends_.codes, ends_.scales, ends_.global_scales, offsets.codes, offsets.scales,
        offsets.global_scales));
  }

  absl::Status StoreBank() {
    const MutablePlanes planes = upload_->GetPlanes();
    const std::string id = upload_->spec().ComputeId(planes);
    if (!upload_->expected_id().empty() && upload_->expected_id() != id) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "id must be the SHA-256 of the weights, %s; got %s", id, Quote(upload_->expected_id())));
    }
    NC_ASSIGN_OR_RETURN(const BankStore::Handle resident,
                        upload_->spec().AddToStore(id, planes, context_.backend, context_.banks));
    WriteBank(*resident, response_.mutable_bank());
    return absl::OkStatus();
  }

  std::shared_ptr<Upload> upload_;
  bool is_shared_ = false;
  bool are_other_shares_pending_ = false;  // This call has finished, and was not the last.
  PlaneSizes offsets_;                     // Of the next part.
  PlaneSizes ends_;                        // Of this call's range of each plane.
};

absl::StatusOr<WorkItem> ValidateGetBank(const HandlerContext& context, v1::GetBankRequest& request,
                                         v1::GetBankResponse& response) {
  if (request.name().empty()) {
    NC_ASSIGN_OR_RETURN(const BankStore::Handle resident, context.banks.Find(request.id()));
    if (resident->hessian()) {
      return absl::InvalidArgumentError(
          absl::StrFormat("id %s is a Hessian; use GetHessian", resident->id));
    }
    WriteBank(*resident, response.mutable_bank());
    return WorkItem{};
  }
  if (!request.id().empty()) {
    return absl::InvalidArgumentError("id and name are mutually exclusive, got both");
  }
  const std::shared_ptr<NamedBankLoader> loader = context.weights.GetLoader();
  NC_RETURN_IF_ERROR(loader->GetSpec(request.name()).status());
  const auto write_response = [&](const ResidentBank& resident) {
    WriteBank(resident, response.mutable_bank());
    response.mutable_bank()->set_name(request.name());
  };
  if (const BankStore::Handle resident = loader->Find(request.name())) {
    write_response(*resident);
    return WorkItem{};
  }
  const auto load_by_name = [&request, loader, write_response]() -> absl::Status {
    NC_ASSIGN_OR_RETURN(const BankStore::Handle resident, loader->Load(request.name()));
    write_response(*resident);
    return absl::OkStatus();
  };
  return WorkItem{.task = WorkerTask{load_by_name}};
}

void ListNamedBanks(const HandlerContext& context, const v1::ListBanksRequest& request,
                    v1::ListBanksResponse& response) {
  const std::shared_ptr<NamedBankLoader> loader = context.weights.GetLoader();
  if (!loader->source()) return;
  std::map<std::string_view, BankSpec> specs;
  const auto add_next_page = [&](const auto& tensors) {
    auto tensor = tensors.upper_bound(request.page_token());
    for (size_t i = 0; i < kBanksPerPage && tensor != tensors.end(); ++i, ++tensor) {
      specs.emplace(tensor->first, BankSpec(tensor->second));
    }
  };
  add_next_page(loader->source()->layouts());
  if (request.include_biases()) add_next_page(loader->source()->biases());
  for (const auto& [name, spec] : specs) {
    v1::Bank* bank = response.add_banks();
    bank->set_name(name);
    spec.Write(bank);
    bank->set_resident_bytes(spec.GetResidentBytes(context.backend));
    if (response.banks_size() == kBanksPerPage) return response.set_next_page_token(name);
  }
}

absl::StatusOr<WorkItem> ListBanks(const HandlerContext& context, v1::ListBanksRequest& request,
                                   v1::ListBanksResponse& response) {
  if (request.named()) {
    return WorkItem{.task = WorkerTask{[&] {
                      // A client that lists the names can then rely on the `changed` flags of
                      // GetInfo.
                      if (request.page_token().empty()) context.weights.CheckFiles();
                      ListNamedBanks(context, request, response);
                      return absl::OkStatus();
                    }}};
  }
  const std::vector<BankStore::Handle> page =
      context.banks.List(request.page_token(), kBanksPerPage, request.include_biases());
  for (const BankStore::Handle& resident : page) WriteBank(*resident, response.add_banks());
  if (page.size() == kBanksPerPage) response.set_next_page_token(page.back()->id);
  return WorkItem{};
}

absl::StatusOr<WorkItem> ValidateDropBank(const HandlerContext& context,
                                          v1::DropBankRequest& request,
                                          v1::DropBankResponse& /*response*/) {
  return WorkItem{.task = WorkerTask{[&] { return context.banks.Drop(request.id()); }}};
}

}  // namespace

std::unique_ptr<Handler> MakeLoadBankHandler(const HandlerContext& context) {
  return std::make_unique<BankUploadHandler>(context);
}

std::unique_ptr<Handler> MakeGetBankHandler(const HandlerContext& context) {
  return MakeUnaryHandler(context, ValidateGetBank);
}

std::unique_ptr<Handler> MakeListBanksHandler(const HandlerContext& context) {
  return MakeUnaryHandler(context, ListBanks);
}

std::unique_ptr<Handler> MakeDropBankHandler(const HandlerContext& context) {
  return MakeUnaryHandler(context, ValidateDropBank);
}

}  // namespace narrowcast::server

#include "server/handlers/bank_reference.h"

#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::server {

absl::StatusOr<BankReference> BankReference::FindById(const HandlerContext& context,
                                                      const std::string& id, Kind kind,
                                                      std::string_view field) {
  BankReference bank;
  NC_ASSIGN_OR_RETURN(bank.handle_, context.banks.Find(id));
  NC_RETURN_IF_ERROR(bank.CheckKind(kind, field));
  return bank;
}

absl::StatusOr<BankReference> BankReference::FindByName(const HandlerContext& context,
                                                        const std::string& name,
                                                        const std::string& expected_id, Kind kind,
                                                        std::string_view field) {
  BankReference bank;
  bank.name_ = &name;
  bank.expected_id_ = &expected_id;
  if (!expected_id.empty()) bank.handle_ = context.banks.FindOrNull(expected_id);
  if (!bank.handle_) {
    bank.loader_ = context.weights.GetLoader();
    if (const std::string id = bank.loader_->GetKnownId(name); !id.empty()) {
      NC_RETURN_IF_ERROR(bank.CheckId(id));
      bank.handle_ = context.banks.FindOrNull(id);
    }
  }
  if (!bank.handle_) {
    absl::StatusOr<BankSpec> spec = bank.loader_->GetSpec(name);
    if (!spec.ok()) return bank.ConvertNameError(spec.status());
    bank.spec_ = *std::move(spec);
  }
  NC_RETURN_IF_ERROR(bank.CheckKind(kind, field));
  return bank;
}

absl::StatusOr<BankReference> BankReference::Find(const HandlerContext& context,
                                                  const v1::BankReference& message, Kind kind,
                                                  std::string_view field) {
  if (message.has_name()) {
    return FindByName(context, message.name(), message.expected_bank_id(), kind, field);
  }
  if (!message.has_id()) {
    return absl::InvalidArgumentError(absl::StrFormat("%s needs an id or a name", field));
  }
  if (!message.expected_bank_id().empty()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s.expected_bank_id applies only to name, which is not set", field));
  }
  return FindById(context, message.id(), kind, field);
}

const Layout* BankReference::layout() const {
  if (spec_) return spec_->weights();
  return handle_->weights() ? &handle_->weights()->layout() : nullptr;
}

const TensorSpec* BankReference::bias_spec() const {
  if (spec_) return spec_->bias();
  return handle_->bias() ? &handle_->bias()->spec : nullptr;
}

absl::Status BankReference::Load() {
  if (handle_) return absl::OkStatus();
  absl::StatusOr<BankStore::Handle> handle = loader_->Load(*name_);
  if (!handle.ok()) return ConvertNameError(handle.status());
  NC_RETURN_IF_ERROR(CheckId((*handle)->id));
  handle_ = *std::move(handle);
  return absl::OkStatus();
}

absl::Status BankReference::CheckKind(Kind kind, std::string_view field) const {
  if (kind == Kind::kWeights ? layout() != nullptr : bias_spec() != nullptr) {
    return absl::OkStatus();
  }
  const char* other_content = bias_spec() ? "a bias" : "a Hessian";
  return absl::InvalidArgumentError(absl::StrFormat(
      "%s must refer to %s, but %s is %s", field,
      kind == Kind::kWeights ? "quantized weights" : "a bias", Quote(name_ ? *name_ : handle_->id),
      layout() ? "quantized weights" : other_content));
}

absl::Status BankReference::CheckId(const std::string& id) const {
  if (expected_id_->empty() || *expected_id_ == id) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "the tensor %s has the id %s, but expected_bank_id is %s, so the server's checkpoint has "
      "changed; get the bank again by name to use the new weights",
      Quote(*name_), id, Quote(*expected_id_)));
}

// A name that had the id `expected_bank_id` was valid, so its rejection means a changed checkpoint.
absl::Status BankReference::ConvertNameError(const absl::Status& status) const {
  if (expected_id_->empty() || !(absl::IsNotFound(status) || absl::IsInvalidArgument(status))) {
    return status;
  }
  return absl::FailedPreconditionError(absl::StrFormat(
      "no tensor %s has the expected_bank_id %s, so the server's checkpoint has changed (%s); get "
      "the bank again by name to use the new weights",
      Quote(*name_), Quote(*expected_id_), status.message()));
}

absl::StatusOr<WorkItem> ReportInvalidRequest(absl::Status error,
                                              std::span<const std::optional<BankReference>> banks) {
  std::vector<BankReference> unchecked_banks;
  for (const std::optional<BankReference>& bank : banks) {
    if (bank && bank->is_id_unchecked()) unchecked_banks.push_back(*bank);
  }
  if (unchecked_banks.empty()) return error;
  auto check_ids = [error = std::move(error),
                    unchecked_banks = std::move(unchecked_banks)]() -> absl::Status {
    // Each copy releases its bank before the next is loaded.
    for (const BankReference& bank : unchecked_banks)
      NC_RETURN_IF_ERROR(BankReference(bank).Load());
    return error;
  };
  return WorkItem{.task = WorkerTask{std::move(check_ids)}};
}

}  // namespace narrowcast::server

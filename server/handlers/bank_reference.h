// Resolves the id or name by which a request refers to a bank.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/handlers/handler.h"

namespace narrowcast::server {

// A bank that is either resident or can be loaded by name. It keeps pointers to its arguments.
class BankReference {
 public:
  enum class Kind : uint8_t { kWeights, kBias };

  // These functions do not block. `field` names the reference in errors.
  static absl::StatusOr<BankReference> FindById(const HandlerContext& context,
                                                const std::string& id, Kind kind,
                                                std::string_view field);
  // `expected_id` may be empty.
  static absl::StatusOr<BankReference> FindByName(const HandlerContext& context,
                                                  const std::string& name,
                                                  const std::string& expected_id, Kind kind,
                                                  std::string_view field);
  static absl::StatusOr<BankReference> Find(const HandlerContext& context,
                                            const v1::BankReference& message, Kind kind,
                                            std::string_view field);

  // Each is null if the bank has the other kind.
  const Layout* layout() const;
  const TensorSpec* bias_spec() const;

  int64_t GetResidentBytes(const Backend& backend) const {
    return spec_ ? spec_->GetResidentBytes(backend) : handle_->bytes;
  }

  // Null until the bank is resident.
  const BankStore::Handle& handle() const { return handle_; }

  // Makes the bank resident. It may block. Fails with FAILED_PRECONDITION for an unexpected id.
  absl::Status Load();

  // Returns whether the bank might have another id, and so another shape, than the caller expects.
  bool is_id_unchecked() const { return !handle_ && !expected_id_->empty(); }

 private:
  absl::Status CheckKind(Kind kind, std::string_view field) const;
  absl::Status CheckId(const std::string& id) const;
  absl::Status ConvertNameError(const absl::Status& status) const;

  BankStore::Handle handle_;
  // These are set only if the bank was not resident when it was found.
  std::optional<BankSpec> spec_;
  std::shared_ptr<NamedBankLoader> loader_;
  const std::string* name_ = nullptr;
  const std::string* expected_id_ = nullptr;
};

// Returns the result of a request that failed validation with `error`. If one of `banks` has an
// unchecked id, the request may be valid for the expected weights. Only loading the bank shows
// that, so the result is then a task that fails with FAILED_PRECONDITION or with `error`.
absl::StatusOr<WorkItem> ReportInvalidRequest(absl::Status error,
                                              std::span<const std::optional<BankReference>> banks);

}  // namespace narrowcast::server

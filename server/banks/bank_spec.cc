#include "server/banks/bank_spec.h"

#include <algorithm>
#include <memory>

#include "absl/strings/str_format.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"
#include "narrowcast/wire/bank_id.h"
#include "narrowcast/wire/messages.h"

namespace narrowcast::server {

absl::StatusOr<BankSpec> BankSpec::Read(const v1::QuantizedTensor& tensor) {
  const auto* dtype = std::ranges::find_if(
      kDenseDtypes, [&](Dtype candidate) { return tensor.format() == ToString(candidate); });
  if (dtype == std::end(kDenseDtypes)) {
    NC_ASSIGN_OR_RETURN(Layout layout, wire::ReadLayout(tensor));
    NC_RETURN_IF_ERROR(layout.CheckBank());
    return BankSpec(std::move(layout));
  }
  NC_ASSIGN_OR_RETURN(TensorSpec bias, TensorSpec::Create(*dtype, tensor.shape(), "weights"));
  if (bias.shape().empty() || bias.shape().size() > 2 || bias.elements() == 0 ||
      tensor.has_block()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "format %s denotes a bias, which needs a non-empty shape [rows] or [experts, rows] and no "
        "block; got the shape %s",
        tensor.format(), FormatShape(bias.shape())));
  }
  return BankSpec(std::move(bias));
}

int64_t BankSpec::element_count() const {
  return bias() ? bias()->elements() : weights()->grid().element_count();
}

PlaneSizes BankSpec::plane_sizes() const {
  if (bias()) return {.codes = bias()->bytes()};
  return {weights()->code_bytes(), weights()->scale_bytes(), weights()->global_scale_bytes()};
}

int64_t BankSpec::GetResidentBytes(const Backend& backend) const {
  return bias() ? bias()->bytes() : backend.GetBankBytes(*weights());
}

absl::Status BankSpec::CheckPlaneSizes(const PlaneSizes& sizes) const {
  if (bias()) {
    if (sizes.total() == sizes.codes) return bias()->CheckBytes(sizes.codes, "weights");
    return absl::InvalidArgumentError(
        absl::StrFormat("scales and global_scale must be empty for a bias, got %d bytes",
                        sizes.total() - sizes.codes));
  }
  NC_RETURN_IF_ERROR(weights()->CheckCodeBytes(sizes.codes));
  NC_RETURN_IF_ERROR(weights()->CheckScaleBytes(sizes.scales));
  return weights()->CheckGlobalScaleBytes(sizes.global_scales);
}

std::string BankSpec::ComputeId(const Planes& planes) const {
  return bias() ? wire::ComputeBankId(*bias(), planes.codes)
                : wire::ComputeBankId(*weights(), planes);
}

absl::StatusOr<BankStore::Handle> BankSpec::AddToStore(const std::string& id, const Planes& planes,
                                                       Backend& backend, BankStore& store) const {
  if (bias()) {
    return store.Add(id, GetResidentBytes(backend), [&] {
      return std::make_unique<BiasBank>(
          *bias(), std::vector<uint8_t>(planes.codes, planes.codes + bias()->bytes()));
    });
  }
  return store.Add(
      id, GetResidentBytes(backend), [&] { return backend.Load(*weights(), planes); },
      [&] { return backend.ValidateWeights(*weights(), planes); });
}

void BankSpec::Write(v1::Bank* message) const {
  if (weights()) return wire::WriteLayout(*weights(), message);
  message->set_format(ToString(bias()->dtype()));
  message->mutable_shape()->Assign(bias()->shape().begin(), bias()->shape().end());
}

}  // namespace narrowcast::server

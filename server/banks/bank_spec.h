// The description of a bank's content before it is resident.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <variant>

#include "absl/status/statusor.h"
#include "narrowcast/backend.h"
#include "narrowcast/v1/narrowcast.pb.h"
#include "server/banks/bank_store.h"

namespace narrowcast::server {

struct PlaneSizes {
  int64_t codes = 0;
  int64_t scales = 0;
  int64_t global_scales = 0;

  int64_t total() const { return codes + scales + global_scales; }
  // Returns the planes of a buffer that holds them consecutively.
  MutablePlanes SplitBuffer(uint8_t* buffer) const {
    return {buffer, buffer + codes, buffer + codes + scales};
  }

  friend bool operator==(const PlaneSizes&, const PlaneSizes&) = default;
};

// Quantized weights, or a dense bias, whose values are its plane of codes.
class BankSpec {
 public:
  explicit BankSpec(Layout weights) : value_(std::move(weights)) {}
  explicit BankSpec(TensorSpec bias) : value_(std::move(bias)) {}
  // `resident` must not be a Hessian.
  explicit BankSpec(const ResidentBank& resident)
      : BankSpec(resident.weights() ? BankSpec(resident.weights()->layout())
                                    : BankSpec(resident.bias()->spec)) {}

  // Fails with INVALID_ARGUMENT unless the format, shape and block are valid for a bank.
  static absl::StatusOr<BankSpec> Read(const v1::QuantizedTensor& tensor);

  // Exactly one of these is not null.
  const Layout* weights() const { return std::get_if<Layout>(&value_); }
  const TensorSpec* bias() const { return std::get_if<TensorSpec>(&value_); }

  int64_t element_count() const;
  PlaneSizes plane_sizes() const;
  int64_t GetResidentBytes(const Backend& backend) const;

  // Fails with INVALID_ARGUMENT unless `sizes` equals plane_sizes().
  absl::Status CheckPlaneSizes(const PlaneSizes& sizes) const;

  std::string ComputeId(const Planes& planes) const;

  // Validates `planes` and makes them resident; see BankStore::Add.
  absl::StatusOr<BankStore::Handle> AddToStore(const std::string& id, const Planes& planes,
                                               Backend& backend, BankStore& store) const;

  // Sets the format, shape and block.
  void Write(v1::Bank* message) const;

 private:
  std::variant<Layout, TensorSpec> value_;
};

}  // namespace narrowcast::server

// Checks of request fields that several plans share. Each error is INVALID_ARGUMENT.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"
#include "narrowcast/layout.h"
#include "narrowcast/tensor.h"

namespace narrowcast {

template <typename... Args>
absl::Status MakeError(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::InvalidArgumentError(absl::StrFormat(format, args...));
}

absl::Status CheckDenseDtype(Dtype dtype, std::string_view field);

// Checks that `activations` can be multiplied by `weights`, and returns their leading axes.
absl::StatusOr<Shape> CheckActivations(const TensorSpec& activations, const Layout& weights);

// Returns the dtype of `bias`, which needs one element for each row of `weights`.
absl::StatusOr<std::optional<Dtype>> CheckBias(const std::optional<TensorSpec>& bias,
                                               const Layout& weights, std::string_view field);

// Returns the indices of `experts`, which must be present exactly if `weights` is a stack. Each
// is read once from `data`, and must be from `min_index` to the stack's last index.
absl::StatusOr<std::vector<int32_t>> ReadExperts(const std::optional<TensorSpec>& experts,
                                                 const uint8_t* data, const TensorSpec& activations,
                                                 const Layout& weights, int32_t min_index);

}  // namespace narrowcast

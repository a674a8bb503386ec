#include "core/field_checks.h"

#include <algorithm>
#include <cstring>

#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"

namespace narrowcast {
namespace {

ShapeView GetLeadingAxes(ShapeView shape) { return shape.first(shape.size() - 1); }

absl::Status CheckExpertShape(const TensorSpec& experts, const TensorSpec& activations) {
  if (experts.dtype() != Dtype::kI32 && experts.dtype() != Dtype::kI64) {
    return MakeError("experts must be i32 or i64, got %s", ToString(experts.dtype()));
  }
  const ShapeView shape = experts.shape();
  const int64_t rows = activations.elements() / activations.shape().back();
  if (shape.size() == 2 && shape[0] == rows) return absl::OkStatus();
  if (!shape.empty() && GetLeadingAxes(shape) == GetLeadingAxes(activations.shape())) {
    return absl::OkStatus();
  }
  return MakeError("experts needs the shape [%d, k], one row for each row of activations; got %s",
                   rows, FormatShape(shape));
}

}  // namespace

absl::Status CheckDenseDtype(Dtype dtype, std::string_view field) {
  if (std::ranges::contains(kDenseDtypes, dtype)) return absl::OkStatus();
  return MakeError("%s must be f32, bf16 or f16, got %s; Cast converts between dtypes", field,
                   ToString(dtype));
}

absl::StatusOr<Shape> CheckActivations(const TensorSpec& activations, const Layout& weights) {
  NC_RETURN_IF_ERROR(CheckDenseDtype(activations.dtype(), "activations"));
  const Shape& shape = activations.shape();
  if (shape.empty() || shape.back() != weights.grid().cols) {
    return MakeError("activations need the shape [..., %d] for weights of shape %s, got %s",
                     weights.grid().cols, FormatShape(weights.shape()), FormatShape(shape));
  }
  return Shape(shape.begin(), shape.end() - 1);
}

absl::StatusOr<std::optional<Dtype>> CheckBias(const std::optional<TensorSpec>& bias,
                                               const Layout& weights, std::string_view field) {
  if (!bias) return std::nullopt;
  NC_RETURN_IF_ERROR(CheckDenseDtype(bias->dtype(), field));
  const ShapeView expected = GetLeadingAxes(weights.shape());
  if (ShapeView(bias->shape()) != expected) {
    return MakeError("%s needs the shape %s, got %s", field, FormatShape(expected),
                     FormatShape(bias->shape()));
  }
  return bias->dtype();
}

absl::StatusOr<std::vector<int32_t>> ReadExperts(const std::optional<TensorSpec>& experts,
                                                 const uint8_t* data, const TensorSpec& activations,
                                                 const Layout& weights, int32_t min_index) {
  const bool is_stack = weights.shape().size() == 3;
  if (is_stack != experts.has_value()) {
    return MakeError("experts must be %s for weights of shape %s",
                     is_stack ? "provided" : "omitted", FormatShape(weights.shape()));
  }
  if (!is_stack) return std::vector<int32_t>();
  NC_RETURN_IF_ERROR(CheckExpertShape(*experts, activations));
  const int64_t expert_count = weights.grid().matrix_count;
  std::vector<int32_t> indices(experts->elements());
  for (int64_t i = 0; i < experts->elements(); ++i) {
    const auto load_index = [&](auto value) -> int64_t {
      std::memcpy(&value, data + i * sizeof(value), sizeof(value));
      return value;
    };
    const int64_t index =
        experts->dtype() == Dtype::kI32 ? load_index(int32_t{}) : load_index(int64_t{});
    if (index < min_index || index >= std::min<int64_t>(expert_count, INT32_MAX)) {
      return MakeError("experts must be from %d to %d for this bank, got %d", min_index,
                       expert_count - 1, index);
    }
    indices[i] = static_cast<int32_t>(index);
  }
  return indices;
}

}  // namespace narrowcast

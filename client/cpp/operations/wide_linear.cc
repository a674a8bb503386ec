#include "client/cpp/operations/wide_linear.h"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "client/cpp/operations/tiling.h"
#include "client/cpp/transport/payload_copy.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::client {
namespace {

constexpr int64_t kColumnMultiple = 32;  // Every fixed block length divides it.

// A quarter of a request is reserved for the bias.
Tiling::Axis SliceRows(const WideLinear& call) {
  const Grid& grid = call.layout.grid();
  const int64_t max_rows =
      call.client.info().max_message_bytes / 4 / (int64_t{sizeof(float)} * grid.matrix_count);
  return {grid.rows, grid.block.rows, std::max<int64_t>(max_rows, 1)};
}

Tiling::Axis SliceColumns(const WideLinear& call) {
  const Grid& grid = call.layout.grid();
  const int64_t max_bytes = call.client.info().max_message_bytes * 3 / 4 - 2 * kOtherFieldBytes;
  const int64_t unit_count = max_bytes / GetDtypeInfo(call.plan.input).bytes / kColumnMultiple;
  return {grid.cols, grid.block.cols, std::max<int64_t>(unit_count, 1) * kColumnMultiple};
}

void AppendRange(const uint8_t* plane, const StridedRange& range, Bytes& output) {
  const size_t offset = output.size();
  output.resize(offset + range.bytes());
  GatherRange(plane, range, output.data() + offset);
}

// Returns the bytes of `slice` of the last axis of a tensor.
StridedRange GetLastAxisRange(Dtype dtype, int64_t tensor_bytes, int64_t extent,
                              Tiling::Axis::Range slice) {
  const int64_t width = GetDtypeInfo(dtype).bytes;
  return {slice.start * width, tensor_bytes / (extent * width), slice.length * width,
          extent * width};
}

Tensor SliceLastAxis(const TensorView& tensor, Tiling::Axis::Range slice) {
  Tensor result{tensor.dtype, tensor.shape};
  result.shape.back() = slice.length;
  AppendRange(tensor.data.data(),
              GetLastAxisRange(tensor.dtype, std::ssize(tensor.data), tensor.shape.back(), slice),
              result.data);
  return result;
}

Quantized SliceWeights(const WideLinear& call, Tiling::Axis::Range rows, Tiling::Axis::Range cols) {
  const Format& format = call.layout.format();
  const Grid& grid = call.layout.grid();
  Quantized slice{format.name, call.layout.shape(), grid.block};
  slice.shape[slice.shape.size() - 2] = rows.length;
  slice.shape.back() = cols.length;
  for (int64_t matrix = 0; matrix < grid.matrix_count; ++matrix) {
    const Tile tile{
        grid, {1, rows.length, cols.length, grid.block}, matrix, rows.start, cols.start};
    AppendRange(call.weights.codes, tile.GetElementRange(1, format.codes_per_byte()), slice.data);
    AppendRange(call.weights.scales, tile.GetScaleRange(format), slice.scales);
  }
  slice.global_scale.assign_range(
      ByteView(call.weights.global_scales, call.layout.global_scale_bytes()));
  return slice;
}

absl::StatusOr<Tensor> MultiplySlice(const WideLinear& call, Tiling::Axis::Range rows,
                                     Tiling::Axis::Range cols, Dtype dtype) {
  NC_ASSIGN_OR_RETURN(
      const RemoteBank bank,
      call.client.Load(SliceWeights(call, rows, cols), call.deadline - absl::Now(), call.affinity));
  LinearOptions options{
      .dtype = dtype, .experts = call.options.experts, .timeout = call.deadline - absl::Now()};
  Tensor bias{};
  if (call.options.bias && cols.start == 0) {
    bias = SliceLastAxis(*call.options.bias, rows);
    options.bias = bias;
  }
  return call.client.Linear(SliceLastAxis(call.activations, cols), bank, options);
}

absl::StatusOr<Tensor> MultiplyRows(const WideLinear& call, Tiling::Axis::Range rows) {
  const Dtype dtype = call.plan.output.dtype();
  const Tiling::Axis columns = SliceColumns(call);
  if (columns.size() == 1) return MultiplySlice(call, rows, columns[0], dtype);
  std::vector<double> sums;
  for (int64_t slice = 0; slice < columns.size(); ++slice) {
    NC_ASSIGN_OR_RETURN(const Tensor partial,
                        MultiplySlice(call, rows, columns[slice], Dtype::kF32));
    sums.resize(partial.data.size() / sizeof(float));
    for (size_t i = 0; i < sums.size(); ++i) {
      float value = 0;
      std::memcpy(&value, &partial.data[i * sizeof(value)], sizeof(value));
      sums[i] += value;
    }
  }
  return call.client.Cast({Dtype::kF64, {std::ssize(sums)}, AsBytes(sums)}, dtype,
                          {.timeout = call.deadline - absl::Now()});
}

}  // namespace

bool WideLinear::CanSlice() const {
  return SliceRows(*this).size() * SliceColumns(*this).size() > 1;
}

absl::Status WideLinear::MultiplyInSlices(ByteSpan output) const {
  const Tiling::Axis rows = SliceRows(*this);
  for (int64_t slice = 0; slice < rows.size(); ++slice) {
    NC_ASSIGN_OR_RETURN(const Tensor result, MultiplyRows(*this, rows[slice]));
    NC_RETURN_IF_ERROR(ScatterPayload(
        absl::MakeCordFromExternal(AsStringView(result.data), [] {}), output,
        GetLastAxisRange(result.dtype, std::ssize(output), layout.grid().rows, rows[slice])));
  }
  return absl::OkStatus();
}

}  // namespace narrowcast::client

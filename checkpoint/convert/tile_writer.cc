#include "checkpoint/convert/tile_writer.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "checkpoint/conventions.h"
#include "checkpoint/convert/global_scale.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::checkpoint {
namespace {

using client::StridedRange;
using client::Tile;

absl::Status WriteRange(PartialFile& file, int64_t offset, const StridedRange& strided,
                        ByteView bytes) {
  const StridedRange range = strided.CoalesceRows();
  for (int64_t row = 0; row < range.rows; ++row) {
    NC_RETURN_IF_ERROR(file.Write(offset + range.offset + row * range.stride,
                                  bytes.subspan(row * range.row_bytes, range.row_bytes)));
  }
  return absl::OkStatus();
}

Bytes GatherRange(const Bytes& plane, const StridedRange& range) {
  Bytes bytes(range.bytes());
  for (int64_t row = 0; row < range.rows; ++row) {
    std::copy_n(&plane[range.offset + row * range.stride], range.row_bytes,
                &bytes[row * range.row_bytes]);
  }
  return bytes;
}

// `scales` holds non-negative f32 values.
void RoundUpToBf16(Bytes& scales) {
  for (size_t i = 0; i < scales.size(); i += sizeof(uint32_t)) {
    uint32_t bits = 0;
    std::memcpy(&bits, &scales[i], sizeof(bits));
    bits = (bits + 0xFFFF) & 0xFFFF0000;
    std::memcpy(&scales[i], &bits, sizeof(bits));
  }
}

absl::StatusOr<TensorView> ReadSlice(const WeightPlan& plan, const Weight& source,
                                     const TensorSlice& slice, bool transposes,
                                     TileWorker& worker) {
  // Requantization converts through f32, so that values are rounded only once.
  const Dtype dtype = plan.dtype.value_or(Dtype::kF32);
  return transposes ? worker.reader.ReadTransposed(source, slice, dtype)
                    : worker.reader.Read(source, slice, dtype);
}

TensorSlice MakeSlice(const Tile& tile, int64_t first_matrix = 0, int64_t first_row = 0) {
  const Grid& grid = tile.grid;
  return {first_matrix + tile.matrix,
          first_row + tile.row,
          tile.col,
          grid.matrix_count,
          grid.rows,
          grid.cols};
}

absl::StatusOr<TensorView> ReadTile(const WeightPlan& plan, const Tile& tile, TileWorker& worker) {
  return ReadSlice(plan, *plan.source, MakeSlice(tile, plan.first_matrix, plan.first_row),
                   plan.transposes, worker);
}

// `global_scales` are in their stored form.
absl::Status WritePlanes(const WeightPlan& plan, const Tile& tile, ByteView codes, ByteView scales,
                         const std::vector<float>& global_scales, PartialFile& file) {
  const Format& format = plan.layout->format();
  NC_RETURN_IF_ERROR(
      WriteRange(file, plan.offsets[0], tile.GetElementRange(1, format.codes_per_byte()), codes));
  if (format.has_global_scale()) {
    NC_RETURN_IF_ERROR(WriteRange(file, plan.offsets[2], tile.GetGlobalScaleRange(format),
                                  AsBytes(global_scales)));
  }
  const StridedRange range = tile.GetScaleRange(format);
  if (plan.tensors[1].bytes == plan.layout->scale_bytes()) {
    return WriteRange(file, plan.offsets[1], range, scales);
  }
  std::vector<uint32_t> f32_bits(scales.size());
  std::ranges::transform(scales, f32_bits.begin(), ConvertE8m0ToF32Bits);
  return WriteRange(file, plan.offsets[1],
                    {4 * range.offset, range.rows, 4 * range.row_bytes, 4 * range.stride},
                    AsBytes(f32_bits));
}

absl::StatusOr<int64_t> WriteMerged(const WeightPlan& plan, const Tile& tile, PartialFile& file,
                                    TileWorker& worker) {
  const Weight& source = *plan.merged_experts[tile.matrix];
  TensorSlice slice = MakeSlice(tile);
  slice.matrix = 0;
  NC_ASSIGN_OR_RETURN(const TensorView values,
                      ReadSlice(plan, source, slice, plan.transposes, worker));
  const int64_t projection_count = std::ssize(plan.merged_experts) / plan.shape[0];
  Tile target{MakeGrid(plan.shape), tile.grid, tile.matrix / projection_count, tile.row, tile.col};
  (plan.transposes ? target.col : target.row) += tile.matrix % projection_count * source.shape[0];
  NC_RETURN_IF_ERROR(WriteRange(
      file, plan.offsets[0], target.GetElementRange(GetDtypeInfo(*plan.dtype).bytes), values.data));
  if (source.layout) return 0;
  if (auto count = CountInfinities(source.data, 0, values.data); count.ok()) return count;
  // The tile may be transposed, so the whole expert is read to report the NaN's stored index.
  NC_ASSIGN_OR_RETURN(
      const TensorView expert,
      worker.reader.Read(source, {.rows = source.shape[0], .cols = source.shape[1]}, *plan.dtype));
  return CountInfinities(source.data, 0, expert.data);
}

}  // namespace

absl::StatusOr<QuantizedBuffers> QuantizeTile(const WeightPlan& plan, const Tile& tile,
                                              QuantizeOptions options, TileWorker& worker) {
  const Format& format = plan.layout->format();
  NC_ASSIGN_OR_RETURN(const TensorView values, ReadTile(plan, tile, worker));
  const int64_t code_bytes =
      options.scales_only ? 0 : tile.GetElementRange(1, format.codes_per_byte()).bytes();
  const int64_t scale_bytes = tile.GetScaleRange(format).bytes();
  const int64_t global_bytes = tile.GetGlobalScaleRange(format).bytes();
  const int64_t bytes = code_bytes + scale_bytes + global_bytes * (options.global_scale ? 2 : 1);
  NC_ASSIGN_OR_RETURN(const ByteSpan buffer, worker.output.Reserve(worker.client, bytes));
  const QuantizedBuffers planes{buffer.first(code_bytes), buffer.subspan(code_bytes, scale_bytes),
                                buffer.subspan(code_bytes + scale_bytes, global_bytes)};
  if (options.global_scale) {  // An input outside shared memory would need a staging region.
    std::ranges::copy(*options.global_scale, buffer.last(global_bytes).begin());
    options.global_scale = buffer.last(global_bytes);
  }
  options.block = tile.grid.block;
  NC_RETURN_IF_ERROR(
      AnnotateWithWeight(worker.client.QuantizeInto(values, format.name, planes, options),
                         plan.name, tile.grid, tile.origin()));
  return planes;
}

absl::Status WriteQuantized(const WeightPlan& plan, const Tile& tile, const Bytes* maxima,
                            PartialFile& file, TileWorker& worker) {
  const Format& format = plan.layout->format();
  QuantizeOptions options{.rule = plan.rule};
  Bytes scales;
  std::vector<float> global;
  if (format.has_global_scale()) {
    global.resize(tile.grid.matrix_count);
    std::ranges::copy(GatherRange(*maxima, tile.GetGlobalScaleRange(format)),
                      AsWritableBytes(global).begin());
    for (float& scale : global)
      scale = plan.stores_reciprocal ? LowerToReciprocalSafe(scale) : scale;
    options.global_scale = AsBytes(global);
  } else if (maxima != nullptr) {
    options.scales = scales = GatherRange(*maxima, tile.GetScaleRange(format));
  } else if (plan.has_bf16_scales) {
    NC_ASSIGN_OR_RETURN(const auto exact, QuantizeTile(plan, tile, {.scales_only = true}, worker));
    scales.assign(exact.scales.begin(), exact.scales.end());
    options.scales = scales;
  }
  if (plan.has_bf16_scales) RoundUpToBf16(scales);
  NC_ASSIGN_OR_RETURN(const QuantizedBuffers planes, QuantizeTile(plan, tile, options, worker));
  for (float& scale : global) scale = plan.stores_reciprocal ? 1 / scale : scale;
  return WritePlanes(plan, tile, planes.data, planes.scales, global, file);
}

absl::Status WriteExistingPlanes(const WeightPlan& plan, const Tile& tile, PartialFile& file,
                                 TileWorker& worker) {
  const Weight& weight = *plan.existing_planes;
  const Format& format = plan.layout->format();
  // Dequantization rejects every code and scale that a reader of the output would.
  NC_RETURN_IF_ERROR(worker.reader.Read(weight, MakeSlice(tile), Dtype::kF32).status());

  const StridedRange code_range = tile.GetElementRange(1, format.codes_per_byte());
  NC_ASSIGN_OR_RETURN(const ByteSpan buffer,
                      worker.output.Reserve(
                          worker.client, code_range.bytes() + tile.GetScaleRange(format).bytes()));
  const ByteSpan codes = buffer.first(code_range.bytes()), scales = buffer.subspan(codes.size());
  NC_RETURN_IF_ERROR(
      weight.data.Read(code_range.offset, code_range.row_bytes, code_range.stride, codes));
  const Grid& grid = tile.grid;
  NC_RETURN_IF_ERROR(ReadScales(weight, tile.full_grid.scale_index(tile.matrix, tile.row, tile.col),
                                grid.matrix_count * grid.scale_rows(), grid.scale_cols(),
                                scales.data()));
  NC_ASSIGN_OR_RETURN(std::vector<float> global,
                      ReadStoredGlobalScales(weight, tile.matrix, grid.matrix_count));
  for (float& scale : global) {
    if (!weight.stores_reciprocal) scale = 1 / LowerToReciprocalSafe(scale);
  }
  if (plan.activations == Activations::kStatic) {
    Bytes input_scale(sizeof(float));
    NC_RETURN_IF_ERROR(FindInputScale(weight)->Read(0, absl::MakeSpan(input_scale)));
    NC_RETURN_IF_ERROR(file.Write(plan.offsets[3], input_scale));
  }
  return WritePlanes(plan, tile, codes, scales, global, file);
}

absl::StatusOr<int64_t> WriteDense(const WeightPlan& plan, const Tile& tile, PartialFile& file,
                                   TileWorker& worker) {
  if (!plan.merged_experts.empty()) return WriteMerged(plan, tile, file, worker);
  NC_ASSIGN_OR_RETURN(const TensorView values, ReadTile(plan, tile, worker));
  NC_RETURN_IF_ERROR(WriteRange(
      file, plan.offsets[0], tile.GetElementRange(GetDtypeInfo(*plan.dtype).bytes), values.data));
  return 0;
}

absl::StatusOr<int64_t> WriteCopy(const WeightPlan& plan, const Tile& tile, PartialFile& file,
                                  TileWorker& worker) {
  NC_ASSIGN_OR_RETURN(const ByteSpan bytes, worker.output.Reserve(worker.client, tile.grid.cols));
  NC_RETURN_IF_ERROR(plan.source->data.Read(tile.col, bytes));
  NC_RETURN_IF_ERROR(file.Write(plan.offsets[0] + tile.col, bytes));
  return CountInfinities(plan.source->data, tile.col, bytes);
}

}  // namespace narrowcast::checkpoint

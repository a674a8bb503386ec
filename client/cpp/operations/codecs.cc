// Quantize, Dequantize and Cast.
#include <algorithm>

#include "client/cpp/operations/arguments.h"
#include "client/cpp/operations/hessian_state.h"
#include "client/cpp/transport/connection.h"
#include "narrowcast/names.h"
#include "narrowcast/plan.h"
#include "narrowcast/wire/messages.h"

namespace narrowcast {
namespace client {
namespace {

constexpr int64_t kUnitElements = 32;  // No fixed block is wider.
// The server reads a whole factored Hessian for each chunk, so smaller chunks are slower.
constexpr int64_t kCalibratedChunkRows = 512;

// Returns the dense and quantized bytes of kUnitElements elements.
int64_t GetUnitBytes(const Layout& layout, Dtype dense_dtype) {
  const Format& format = layout.format();
  const int64_t block_cols = std::clamp<int64_t>(layout.grid().cols, 1, layout.grid().block.cols);
  const int scale_bytes = GetDtypeInfo(format.scale).bytes + (format.has_global_scale() ? 4 : 0);
  return kUnitElements * GetDtypeInfo(dense_dtype).bytes + kUnitElements / format.codes_per_byte() +
         CeilDiv(kUnitElements, block_cols) * scale_bytes;
}

// Returns tiles whose dense and quantized bytes together fit in `chunk_bytes`.
Tiling MakeTiling(int64_t chunk_bytes, const Layout& layout, Dtype dense_dtype, bool keep_blocks) {
  const int64_t unit_count = std::max<int64_t>(chunk_bytes / GetUnitBytes(layout, dense_dtype), 1);
  return {layout.grid(), unit_count * kUnitElements, keep_blocks};
}

Shape GetChunkShape(const Tile& tile, const Layout& layout) {
  if (tile.grid.element_count() == layout.grid().element_count()) return layout.shape();
  return {tile.grid.matrix_count, tile.grid.rows, tile.grid.cols};
}

// For a calibrated call, returns the plan of the format's default rule.
absl::StatusOr<QuantizePlan> PlanAnyRule(const TensorSpec& input, std::string_view format,
                                         const QuantizeOptions& options) {
  const QuantizeSettings settings{options.block,
                                  options.rule,
                                  options.target,
                                  options.scales_only,
                                  options.scales.has_value(),
                                  options.global_scale.has_value()};
  if (!options.hessian && !options.hessian_diagonal) return PlanQuantize(input, format, settings);
  if (options.hessian && options.hessian_diagonal) {
    return absl::InvalidArgumentError(
        "hessian and hessian_diagonal are mutually exclusive; omit one");
  }
  HessianPlan hessian{};
  if (options.hessian) {
    hessian = options.hessian->state().plan();
  } else {
    NC_ASSIGN_OR_RETURN(const TensorSpec spec,
                        MakeSpec(*options.hessian_diagonal, "hessian_diagonal"));
    NC_ASSIGN_OR_RETURN(hessian, PlanHessian(spec, format));
    if (!hessian.is_diagonal) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "hessian_diagonal needs the shape [cols], got %s; pass a matrix to LoadHessian",
          FormatShape(spec.shape())));
    }
  }
  NC_ASSIGN_OR_RETURN(CalibratedPlan plan,
                      PlanCalibratedQuantize(input, format, hessian, settings));
  return std::move(plan.base);
}

absl::StatusOr<QuantizePlan> MakePlan(const TensorView& input, std::string_view format,
                                      const QuantizeOptions& options) {
  NC_ASSIGN_OR_RETURN(const TensorSpec spec, MakeSpec(input, "input"));
  NC_ASSIGN_OR_RETURN(QuantizePlan plan, PlanAnyRule(spec, format, options));
  const std::optional<ByteView>& scales = options.scales;
  const std::optional<ByteView>& global_scale = options.global_scale;
  if (scales) NC_RETURN_IF_ERROR(plan.layout.CheckScaleBytes(scales->size()));
  if (global_scale) NC_RETURN_IF_ERROR(plan.layout.CheckGlobalScaleBytes(global_scale->size()));
  return plan;
}

absl::StatusOr<DequantizePlan> MakePlan(const QuantizedView& input, Dtype dtype) {
  NC_ASSIGN_OR_RETURN(const Layout layout, MakeLayout(input));
  return PlanDequantize(layout, dtype);
}

absl::StatusOr<CastPlan> MakePlan(const TensorView& input, Dtype dtype,
                                  const CastOptions& options) {
  NC_ASSIGN_OR_RETURN(const TensorSpec spec, MakeSpec(input, "input"));
  return PlanCast(spec, dtype, {options.overflow, options.bitcast});
}

// A scale that spans chunks needs an extra pass, which takes the maximum of the chunks' scales.
// Later passes send that scale as an input, and discard the copy in the response.
class QuantizeOperation : public TypedOperation<v1::QuantizeRequest, v1::QuantizeResponse> {
 public:
  QuantizeOperation(const QuantizePlan& plan, ByteView input, const QuantizeOptions& options)
      : plan_(plan), input_(input), options_(options) {
    min_error_priority = 0;
  }

  absl::Status Run(Connection& connection, const QuantizedBuffers& output) {
    output_ = output;
    context.deadline = connection.ComputeDeadline(options_.timeout);
    if (options_.hessian) {
      context = options_.hessian->state().MakeCallContext(connection, context.deadline);
    }
    if (is_calibrated_) SelectMinChunkBytes(connection);
    return connection.dispatcher.RunTransfer(
        *this,
        {input_, options_.scales.value_or(ByteView()), options_.global_scale.value_or(ByteView()),
         options_.hessian_diagonal ? options_.hessian_diagonal->data : ByteView()},
        {output.data, output.scales, output.global_scale});
  }

 private:
  enum class Pass { kReduceGlobalScale, kReduceScales, kFinal };

  // A calibrated call never splits a row.
  void SelectMinChunkBytes(const Connection& connection) {
    const Grid& grid = plan_.layout.grid();
    const int64_t row_bytes =
        CeilDiv(grid.cols, kUnitElements) * GetUnitBytes(plan_.layout, plan_.input);
    int64_t row_count = 1;
    if (options_.hessian && connection.options.piece_bytes == 0) {
      row_count = std::min(connection.info.max_message_bytes * 3 / 4 / row_bytes,
                           grid.matrix_count * grid.rows);
    }
    min_chunk_bytes_ = std::clamp<int64_t>(row_count, 1, kCalibratedChunkRows) * row_bytes;
    if (min_chunk_bytes_ > connection.chunk_bytes) oversized_chunk_bytes = min_chunk_bytes_;
  }

  void Start(int64_t chunk_bytes) override {
    tiling = MakeTiling(std::max(chunk_bytes, min_chunk_bytes_), plan_.layout, plan_.input,
                        !plan_.has_input_scales && !is_calibrated_);
    scales_ = options_.scales;
    global_scale_ = options_.global_scale;
    SelectPass();
  }

  bool StartNextPass() override {
    if (pass_ == Pass::kFinal || (pass_ == Pass::kReduceScales && plan_.scales_only)) return false;
    if (pass_ == Pass::kReduceGlobalScale) global_scale_ = output_.global_scale;
    if (pass_ == Pass::kReduceScales) scales_ = output_.scales;
    SelectPass();
    return true;
  }

  void SelectPass() {
    scales_mode_ = {.discard = scales_ && !options_.scales};
    global_scale_mode_ = {.discard = global_scale_ && !options_.global_scale};
    pass_ = Pass::kFinal;
    if (format_.has_global_scale() && !global_scale_ && tiling.splits_matrices()) {
      pass_ = Pass::kReduceGlobalScale;
      std::ranges::fill(output_.global_scale, 0);
      scales_mode_.discard = true;
      global_scale_mode_.max_reduce_width = sizeof(float);
    } else if (!scales_ && tiling.splits_blocks()) {
      pass_ = Pass::kReduceScales;
      std::ranges::fill(output_.scales, 0);
      scales_mode_.max_reduce_width = GetDtypeInfo(format_.scale).bytes;
    }
  }

  void BuildRequest(const Tile& tile, ChunkBuffers& buffers,
                    v1::QuantizeRequest& request) override {
    const bool scales_only = plan_.scales_only || pass_ != Pass::kFinal;
    const StridedRange input_range = tile.GetElementRange(GetDtypeInfo(plan_.input).bytes);
    const StridedRange code_range = tile.GetElementRange(1, format_.codes_per_byte());
    const StridedRange scale_range = tile.GetScaleRange(format_);
    const StridedRange global_range = tile.GetGlobalScaleRange(format_);
    v1::Tensor* input = request.mutable_input();
    wire::WriteSpec(plan_.input, GetChunkShape(tile, plan_.layout), input);
    input->set_data(buffers.AddInput(input_, input_range, input->mutable_data_place()));
    request.set_format(format_.name);
    request.set_scales_only(scales_only);
    if (options_.block) wire::WriteBlock(*options_.block, request.mutable_block());
    if (options_.rule && !is_calibrated_) request.set_rule(ToString(*options_.rule));
    // The scales that span chunks are those of the default rule, which the earlier passes use.
    if (is_calibrated_ && pass_ == Pass::kFinal) AddHessian(buffers, request);
    if (options_.target) request.set_target(*options_.target);
    if (scales_) {
      request.set_scales(buffers.AddInput(*scales_, scale_range, request.mutable_scales_place()));
    }
    if (global_scale_) {
      request.set_global_scale(
          buffers.AddInput(*global_scale_, global_range, request.mutable_global_scale_place()));
    }
    wire::WriteOrigin(tile.origin(), request.mutable_origin());
    buffers.AddOutput(output_.data, scales_only ? StridedRange{} : code_range,
                      request.mutable_output_data_place());
    buffers.AddOutput(output_.scales, scale_range, request.mutable_output_scales_place(),
                      scales_mode_);
    buffers.AddOutput(output_.global_scale, global_range,
                      request.mutable_output_global_scale_place(), global_scale_mode_);
  }

  void AddHessian(ChunkBuffers& buffers, v1::QuantizeRequest& request) const {
    request.set_rule(ToString(Rule::kCalibrated));
    if (options_.hessian) return request.set_hessian(options_.hessian->id());
    const TensorView& diagonal = *options_.hessian_diagonal;
    v1::Tensor* tensor = request.mutable_hessian_diagonal();
    wire::WriteSpec(diagonal.dtype, diagonal.shape, tensor);
    tensor->set_data(buffers.AddInput(diagonal.data, tensor->mutable_data_place()));
  }

  absl::Status HandleResponse(const ChunkBuffers& buffers,
                              const v1::QuantizeResponse& response) override {
    const v1::QuantizedTensor& chunk = response.output();
    return buffers.CopyOutputs({chunk.data(), chunk.scales(), chunk.global_scale()});
  }

  const QuantizePlan& plan_;
  const Format& format_ = plan_.layout.format();
  const ByteView input_;
  const QuantizeOptions& options_;
  const bool is_calibrated_ = options_.hessian || options_.hessian_diagonal;
  int64_t min_chunk_bytes_ = 0;
  QuantizedBuffers output_;
  Pass pass_ = Pass::kFinal;
  std::optional<ByteView> scales_, global_scale_;  // From the caller or from an earlier pass.
  ChunkBuffers::OutputMode scales_mode_, global_scale_mode_;
};

class DequantizeOperation : public TypedOperation<v1::DequantizeRequest, v1::DequantizeResponse> {
 public:
  DequantizeOperation(const DequantizePlan& plan, const QuantizedView& input, ByteSpan output)
      : layout_(plan.layout), dtype_(plan.output.dtype()), input_(input), output_(output) {}

  absl::Status Run(Connection& connection, const Timeout& timeout) {
    context.deadline = connection.ComputeDeadline(timeout);
    return connection.dispatcher.RunTransfer(
        *this, {input_.data, input_.scales, input_.global_scale}, {output_});
  }

 private:
  void Start(int64_t chunk_bytes) override {
    tiling = MakeTiling(chunk_bytes, layout_, dtype_, /*keep_blocks=*/false);
  }

  void BuildRequest(const Tile& tile, ChunkBuffers& buffers,
                    v1::DequantizeRequest& request) override {
    const Format& format = layout_.format();
    v1::QuantizedTensor* chunk = request.mutable_input();
    wire::WriteLayout(layout_, chunk);
    const Shape shape = GetChunkShape(tile, layout_);
    chunk->mutable_shape()->Assign(shape.begin(), shape.end());
    chunk->set_data(buffers.AddInput(input_.data, tile.GetElementRange(1, format.codes_per_byte()),
                                     chunk->mutable_data_place()));
    chunk->set_scales(
        buffers.AddInput(input_.scales, tile.GetScaleRange(format), chunk->mutable_scales_place()));
    chunk->set_global_scale(buffers.AddInput(input_.global_scale, tile.GetGlobalScaleRange(format),
                                             chunk->mutable_global_scale_place()));
    buffers.AddOutput(output_, tile.GetElementRange(GetDtypeInfo(dtype_).bytes),
                      request.mutable_output_place());
    request.set_dtype(ToString(dtype_));
    wire::WriteOrigin(tile.origin(), request.mutable_origin());
  }

  const Layout& layout_;
  const Dtype dtype_;
  const QuantizedView& input_;
  const ByteSpan output_;
};

class CastOperation : public TypedOperation<v1::CastRequest, v1::CastResponse> {
 public:
  CastOperation(const TensorView& input, Dtype dtype, const CastOptions& options)
      : input_(input), dtype_(dtype), options_(options) {}

  absl::Status Run(Connection& connection, ByteSpan output) {
    output_ = output;
    context.deadline = connection.ComputeDeadline(options_.timeout);
    return connection.dispatcher.RunTransfer(*this, {input_.data}, {output});
  }

 private:
  void Start(int64_t chunk_bytes) override {
    tiling = {{1, 1, std::ssize(input_.data) / input_width_, {1, 1}},
              CeilDiv(chunk_bytes, input_width_ + output_width_)};
  }

  void BuildRequest(const Tile& tile, ChunkBuffers& buffers, v1::CastRequest& request) override {
    v1::Tensor* chunk = request.mutable_input();
    wire::WriteSpec(input_.dtype, tiling.size() == 1 ? input_.shape : Shape{tile.grid.cols}, chunk);
    chunk->set_data(buffers.AddInput(input_.data, tile.GetElementRange(input_width_),
                                     chunk->mutable_data_place()));
    buffers.AddOutput(output_, tile.GetElementRange(output_width_), request.mutable_output_place());
    request.set_dtype(ToString(dtype_));
    request.set_overflow(ToString(options_.overflow));
    request.set_bitcast(options_.bitcast);
    request.mutable_origin()->set_first(tile.col);
  }

  const TensorView& input_;
  const Dtype dtype_;
  const CastOptions& options_;
  const int64_t input_width_ = GetDtypeInfo(input_.dtype).bytes;
  const int64_t output_width_ = GetDtypeInfo(dtype_).bytes;
  ByteSpan output_;
};

}  // namespace
}  // namespace client

absl::StatusOr<Quantized> Client::Quantize(const TensorView& input, std::string_view format,
                                           const QuantizeOptions& options) const {
  NC_ASSIGN_OR_RETURN(const QuantizePlan plan, client::MakePlan(input, format, options));
  const Layout& layout = plan.layout;
  const int64_t code_bytes = plan.scales_only ? 0 : layout.code_bytes();
  Quantized result{layout.format().name, layout.shape(), layout.grid().block};
  NC_ASSIGN_OR_RETURN(result.data, client::AllocateBytes(code_bytes));
  NC_ASSIGN_OR_RETURN(result.scales, client::AllocateBytes(layout.scale_bytes()));
  NC_ASSIGN_OR_RETURN(result.global_scale, client::AllocateBytes(layout.global_scale_bytes()));
  const QuantizedBuffers output{absl::MakeSpan(result.data), absl::MakeSpan(result.scales),
                                absl::MakeSpan(result.global_scale)};
  NC_RETURN_IF_ERROR(
      client::QuantizeOperation(plan, input.data, options).Run(*connection_, output));
  return result;
}

absl::Status Client::QuantizeInto(const TensorView& input, std::string_view format,
                                  const QuantizedBuffers& output,
                                  const QuantizeOptions& options) const {
  NC_ASSIGN_OR_RETURN(const QuantizePlan plan, client::MakePlan(input, format, options));
  if (!plan.scales_only) NC_RETURN_IF_ERROR(plan.layout.CheckCodeBytes(output.data.size()));
  NC_RETURN_IF_ERROR(plan.layout.CheckScaleBytes(output.scales.size()));
  NC_RETURN_IF_ERROR(plan.layout.CheckGlobalScaleBytes(output.global_scale.size()));
  return client::QuantizeOperation(plan, input.data, options).Run(*connection_, output);
}

absl::StatusOr<Tensor> Client::Dequantize(const QuantizedView& input,
                                          const DequantizeOptions& options) const {
  NC_ASSIGN_OR_RETURN(const DequantizePlan plan, client::MakePlan(input, options.dtype));
  NC_ASSIGN_OR_RETURN(Tensor result, client::AllocateTensor(plan.output));
  client::DequantizeOperation operation(plan, input, absl::MakeSpan(result.data));
  NC_RETURN_IF_ERROR(operation.Run(*connection_, options.timeout));
  return result;
}

absl::Status Client::DequantizeInto(const QuantizedView& input, ByteSpan output,
                                    const DequantizeOptions& options) const {
  NC_ASSIGN_OR_RETURN(const DequantizePlan plan, client::MakePlan(input, options.dtype));
  NC_RETURN_IF_ERROR(plan.output.CheckBytes(output.size(), "output"));
  return client::DequantizeOperation(plan, input, output).Run(*connection_, options.timeout);
}

absl::StatusOr<Tensor> Client::Cast(const TensorView& input, Dtype dtype,
                                    const CastOptions& options) const {
  NC_ASSIGN_OR_RETURN(const CastPlan plan, client::MakePlan(input, dtype, options));
  NC_ASSIGN_OR_RETURN(Tensor result, client::AllocateTensor(plan.output));
  client::CastOperation operation(input, dtype, options);
  NC_RETURN_IF_ERROR(operation.Run(*connection_, absl::MakeSpan(result.data)));
  return result;
}

absl::Status Client::CastInto(const TensorView& input, Dtype dtype, ByteSpan output,
                              const CastOptions& options) const {
  NC_ASSIGN_OR_RETURN(const CastPlan plan, client::MakePlan(input, dtype, options));
  NC_RETURN_IF_ERROR(plan.output.CheckBytes(output.size(), "output"));
  return client::CastOperation(input, dtype, options).Run(*connection_, output);
}

}  // namespace narrowcast

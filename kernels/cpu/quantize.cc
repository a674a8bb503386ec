#include <atomic>
#include <vector>

#include "kernels/cpu/operations.h"
#include "narrowcast/codec/dispatch.h"

namespace narrowcast::cpu {
namespace {

class Quantizer {
 public:
  Quantizer(CpuContext context, const QuantizePlan& plan, const uint8_t* input,
            const MutablePlanes& output)
      : context_(context), plan_(plan), input_(input), output_(output) {}

  absl::Status Run() {
    const bool choose_global = format_.has_global_scale() && !plan_.has_input_global_scales;
    if (grid_.element_count() == 0) {
      for (int64_t matrix = 0; choose_global && matrix < grid_.matrix_count; ++matrix) {
        codec::StoreAt(output_.global_scales, matrix, codec::ChooseGlobalScale(0, scale_params_));
      }
      return absl::OkStatus();
    }
    const Tiling tiling(grid_, format_.has_global_scale());
    const bool has_split_blocks = tiling.splits_blocks() && !plan_.has_input_scales;
    if (choose_global) ChooseGlobalScales();
    if (has_split_blocks) ChooseSplitScales(tiling);
    if (!first_error_.has_error() && !(has_split_blocks && plan_.scales_only)) {
      tiling.ForEach(context_.pool, [&](const Tile& tile, const Tile& next) {
        QuantizeTile(tile, next, /*choose_scales=*/!has_split_blocks && !plan_.has_input_scales);
      });
    }
    if (first_error_.has_error()) return MakeElementError(first_error_.get(), grid_, plan_.origin);
    if (!plan_.has_input_scales && !plan_.has_input_global_scales) return absl::OkStatus();
    if (plan_.scales_only) return ValidateGlobalScales();
    return ValidateWeights(context_, plan_.layout, output_, plan_.origin);
  }

 private:
  const uint8_t* GetInput(const Tile& tile) const {
    return input_ + tile.first_element * GetDtypeInfo(plan_.input).bytes;
  }
  uint8_t* GetScales(int64_t index) const {
    return output_.scales + index * GetDtypeInfo(format_.scale).bytes;
  }

  // Writes the amax of each block. If one is not finite, records an error and returns false.
  bool ComputeAmax(const Tile& tile, float* amax) {
    if (codec::IsFinite(kernels_.compute_amax(tile, GetInput(tile), amax))) return true;
    codec::VisitDense(plan_.input, [&](auto dtype) {
      for (int64_t row = 0; row < tile.rows; ++row) {
        const int64_t begin = tile.first_element + row * tile.stride;
        first_error_.ScanRange(begin, begin + tile.cols, [&](int64_t index) {
          const float x = codec::Decode<dtype>(codec::LoadAt<codec::Raw<dtype>>(input_, index));
          return codec::IsFinite(x) ? ElementErrorKind::kNone : ElementErrorKind::kNonfiniteInput;
        });
      }
    });
    return false;
  }

  void ChooseGlobalScales() {
    // Each tile is one long block of a matrix.
    constexpr int64_t kBlockCols = 1 << 16;
    const Tiling tiling({grid_.matrix_count, 1, grid_.rows * grid_.cols, {1, kBlockCols}},
                        /*preserve_matrices=*/true);
    std::vector<std::atomic<float>> maxima(grid_.matrix_count);
    tiling.ForEach(context_.pool, [&](const Tile& tile, const Tile& /*next*/) {
      float amax = 0;
      if (ComputeAmax(tile, &amax)) UpdateAtomicMax(maxima[tile.matrix], amax);
    });
    for (int64_t matrix = 0; matrix < grid_.matrix_count; ++matrix) {
      codec::StoreAt(output_.global_scales, matrix,
                     codec::ChooseGlobalScale(maxima[matrix], scale_params_));
    }
  }

  void ChooseSplitScales(const Tiling& tiling) {
    std::vector<std::atomic<float>> maxima(grid_.scale_count());
    tiling.ForEach(context_.pool, [&](const Tile& tile, const Tile& /*next*/) {
      ColumnFactors::Buffer amax;
      if (!ComputeAmax(tile, amax.data())) return;
      for (int64_t i = 0; i < tile.scale_count; ++i)
        UpdateAtomicMax(maxima[tile.first_scale + i], amax[i]);
    });
    const int64_t scales_per_matrix = grid_.scale_count() / grid_.matrix_count;
    for (int64_t i = 0; i < std::ssize(maxima); ++i) {
      const float amax = maxima[i];
      kernels_.choose_scales(&amax, 1, scale_params_,
                             GetGlobalScale(plan_.layout, output_, i / scales_per_matrix),
                             GetScales(i));
    }
  }

  void QuantizeTile(const Tile& tile, const Tile& next, bool choose_scales) {
    ColumnFactors::Buffer amax;
    ComputeAmax(tile, amax.data());
    const int64_t count = tile.scale_count;
    uint8_t* scales = GetScales(tile.first_scale);
    const float global_scale = GetGlobalScale(plan_.layout, output_, tile.matrix);
    if (choose_scales) {
      kernels_.choose_scales(amax.data(), count, scale_params_, global_scale, scales);
      if (plan_.rule == Rule::kSearch)
        kernels_.search_scales(GetInput(tile), count, global_scale, scales);
    }
    if (plan_.scales_only) return;

    ColumnFactors factors;
    const bool use_offsets = kernels_.compute_offsets != nullptr &&
                             !ColumnFactors::IsPerColumn(tile) &&
                             kernels_.compute_offsets(scales, amax.data(), count, factors.blocks());
    if (!use_offsets) kernels_.compute_reciprocals(scales, count, global_scale, factors.blocks());
    factors.ExpandToColumns(tile);
    // A single row is encoded faster than the next can be loaded, so it prefetches two tiles ahead.
    const uint8_t* prefetch =
        GetInput(next) + (tile.rows == 1 ? GetInput(next) - GetInput(tile) : 0);
    uint8_t* codes = output_.codes + tile.first_element / format_.codes_per_byte();
    const auto encode = use_offsets ? kernels_.encode_by_offset : kernels_.encode;
    encode({tile, factors, GetInput(tile), codes, prefetch,
            plan_.layout.code_bytes() >= kStreamBytes});
  }

  absl::Status ValidateGlobalScales() const {
    for (int64_t matrix = 0; matrix < grid_.matrix_count; ++matrix) {
      if (codec::IsValidScale(GetGlobalScale(plan_.layout, output_, matrix))) continue;
      return MakeElementError({ElementErrorKind::kInvalidScale, grid_.element_index(matrix, 0, 0)},
                              grid_, plan_.origin);
    }
    return absl::OkStatus();
  }

  CpuContext context_;
  const QuantizePlan& plan_;
  const uint8_t* input_;
  MutablePlanes output_;
  const Format& format_ = plan_.layout.format();
  const Grid& grid_ = plan_.layout.grid();
  QuantizeKernels kernels_ = context_.kernel_table.select_quantize(plan_.input, format_);
  codec::ScaleParams scale_params_ = codec::MakeScaleParams(format_, plan_.rule, plan_.target);
  FirstElementError first_error_;
};

}  // namespace

absl::Status Quantize(CpuContext context, const QuantizePlan& plan, const uint8_t* input,
                      const MutablePlanes& output) {
  return Quantizer(context, plan, input, output).Run();
}

}  // namespace narrowcast::cpu

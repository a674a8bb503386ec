#include "checkpoint/plan/variant.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "checkpoint/conventions.h"
#include "narrowcast/names.h"

namespace narrowcast::checkpoint {
namespace {

bool CanDescribe(Method method, const Scheme& default_scheme, const Scheme& scheme) {
  const Format& format = *scheme.format;
  const bool has_all_rows = scheme.block_rows == kMaxBlockDimension;
  const bool has_all_cols = scheme.block_cols == kMaxBlockDimension;
  const bool is_per_row = scheme.block_rows == 1 && has_all_cols;
  switch (method) {
    case Method::kFp8:
      return format.element == Dtype::kE4m3 && !format.fixed_block && !is_per_row &&
             scheme.block() == default_scheme.block();
    case Method::kCompressedTensors:
      return !format.has_target() && (is_per_row || has_all_rows == has_all_cols);
    default:
      return scheme == default_scheme;
  }
}

class SchemeAssigner {
 public:
  SchemeAssigner(const Request& request, const Variant& variant)
      : request_(request), variant_(variant), result_{variant} {}

  Assignment Assign() && {
    result_.default_scheme = MakeRequestedScheme(*request_.choice.format);
    result_.decisions.reserve(candidates_.size());
    for (const Candidate& candidate : candidates_) result_.decisions.push_back(Decide(candidate));
    if (request_.is_portable()) {
      UpdateTraits();
      ApplyDenseLimits();
    }
    if (request_.input->is_directory() && !request_.options->allow_unportable) AlignFusedGroups();
    UpdateTraits();
    CountElements();
    if (request_.input->is_directory()) MatchTable();
    return std::move(result_);
  }

 private:
  Scheme MakeScheme(const Format& format, Block block, bool has_input_scale) const {
    const bool is_dynamic = format.element == Dtype::kE4m3 && variant_.quantizes_fp8_activations;
    return {&format, block.rows, block.cols,
            has_input_scale && format.has_global_scale() ? Activations::kStatic
            : is_dynamic                                 ? Activations::kDynamic
                                                         : Activations::kNone};
  }

  Scheme MakeRequestedScheme(const Format& format) const {
    const Block block = format.fixed_block    ? format.block
                        : format.has_target() ? request_.block.value_or(format.block)
                                              : variant_.fp8_block;
    return MakeScheme(format, block, request_.options->quantizes_activations);
  }

  // Returns the storage of `candidate` if it stays dense.
  Storage GetDenseStorage(const Candidate& candidate) const {
    if (candidate.is_stack || (candidate.is_mergeable && !variant_.splits_stacks)) {
      return Storage::kStack;
    }
    return candidate.is_expert ? Storage::kExpert : Storage::kLinear;
  }

  Decision MakeDense(const Candidate& candidate, std::string reason) const {
    return {.storage = GetDenseStorage(candidate), .reason = std::move(reason)};
  }

  // Returns the decision for a weight that the request does not convert.
  Decision Skip(const Candidate& candidate, std::string reason) const {
    Decision decision = MakeDense(candidate, std::move(reason));
    const bool is_merged = decision.storage == Storage::kStack && !candidate.is_stack;
    if (variant_.keeps_quantized && !is_merged && IsKeepable(request_, candidate)) {
      const Weight& weight = *candidate.weight;
      decision.is_kept = true;
      decision.scheme = MakeScheme(weight.layout->format(), weight.layout->grid().block,
                                   FindInputScale(weight) != nullptr);
    }
    return decision;
  }

  Decision Decide(const Candidate& candidate) {
    if (!candidate.is_selected()) return Skip(candidate, candidate.reason);
    Decision decision{.storage = GetDenseStorage(candidate)};
    if (candidate.is_mergeable && !variant_.splits_stacks) {
      return MakeDense(candidate, "experts that the targets read only as one dense stack");
    }
    if (variant_.method == Method::kGptOss && !candidate.is_stack) {
      if (&request_.GetChoice(candidate) != &request_.choice) result_.is_describable = false;
      return MakeDense(candidate, "gpt-oss's convention applies only to experts");
    }
    if (candidate.split_shape && variant_.splits_stacks && variant_.method != Method::kGptOss) {
      decision.storage = Storage::kSplit;
    }
    const Format* format = request_.GetChoice(candidate).format;
    if (variant_.replaces_nvfp4_experts && format->has_global_scale() &&
        (decision.storage == Storage::kExpert || decision.storage == Storage::kSplit)) {
      format = ParseFormat("fp4_planar").value();
    }
    decision.scheme = MakeRequestedScheme(*format);
    if (format->codes_per_byte() > 1 &&
        GetMatrixShape(candidate, decision).cols % format->block.cols != 0) {
      return MakeDense(candidate, absl::StrFormat("its column count is not a multiple of %d",
                                                  format->block.cols));
    }
    return decision;
  }

  Block GetMatrixShape(const Candidate& candidate, const Decision& decision) const {
    const Shape& shape =
        decision.storage == Storage::kSplit ? *candidate.split_shape : candidate.shape;
    const bool swaps = variant_.method == Method::kGptOss && candidate.is_stack;
    return {shape[shape.size() - 2 + swaps], shape[shape.size() - 1 - swaps]};
  }

  const Architecture::Matches& Match(size_t index) const {
    const Decision& decision = result_.decisions[index];
    const auto [rows, cols] = GetMatrixShape(candidates_[index], decision);
    return request_.architecture->Match({candidates_[index].module_matches, variant_.method,
                                         decision.scheme, decision.storage, rows, cols,
                                         has_mixed_formats_, result_.has_mixed_experts});
  }

  void UpdateTraits() {
    std::set<Scheme> schemes, expert_schemes;
    for (size_t i = 0; i < candidates_.size(); ++i) {
      const Decision& decision = result_.decisions[i];
      if (decision.scheme.format != nullptr) schemes.insert(decision.scheme);
      if (decision.storage != Storage::kLinear && candidates_[i].is_matrix &&
          (candidates_[i].is_main_network || decision.scheme.format != nullptr)) {
        expert_schemes.insert(decision.scheme);
      }
    }
    has_mixed_formats_ = schemes.size() > 1;
    result_.has_mixed_experts = expert_schemes.size() > 1;
  }

  void ApplyDenseLimits() {
    for (size_t i = 0; i < candidates_.size(); ++i) {
      if (result_.decisions[i].scheme.format == nullptr) continue;
      for (const Limit* limit : Match(i).limits) {
        const std::string loader = limit->keep_dense ? request_.GetAffectedTarget(*limit) : "";
        if (loader.empty()) continue;
        result_.decisions[i] = MakeDense(candidates_[i], absl::StrCat(loader, " ", limit->reason));
        break;
      }
    }
  }

  // An engine loads fused layers as one matrix and a layer's experts as one module, so one skipped
  // member causes its entire group to be skipped.
  void AlignFusedGroups() {
    std::vector<Decision>& decisions = result_.decisions;
    std::vector<const Decision*> skipped(request_.candidates->group_count);
    for (size_t i = 0; i < candidates_.size(); ++i) {
      const Decision*& first = skipped[candidates_[i].group_index];
      if (!first && candidates_[i].is_matrix && !decisions[i].is_quantized()) first = &decisions[i];
    }
    std::vector<bool> is_uneven(skipped.size());
    for (size_t i = 0; i < candidates_.size(); ++i) {
      const Decision* first = skipped[candidates_[i].group_index];
      if (first == nullptr) continue;
      if (decisions[i].is_quantized()) {
        decisions[i] = Skip(candidates_[i], absl::StrCat("engines fuse it with a skipped layer (",
                                                         first->reason, ")"));
      }
      if (candidates_[i].is_matrix && decisions[i].scheme != first->scheme) {
        is_uneven[candidates_[i].group_index] = true;
      }
    }
    for (size_t i = 0; i < candidates_.size(); ++i) {
      if (!is_uneven[candidates_[i].group_index]) continue;
      decisions[i] = MakeDense(candidates_[i], decisions[i].reason);
    }
  }

  void CountElements() {
    std::vector<bool> is_filtered(request_.candidates->group_count);
    for (const Candidate& candidate : candidates_) {
      if (candidate.is_filtered && candidate.is_matrix) is_filtered[candidate.group_index] = true;
    }
    std::map<std::string_view, double> dense_counts;
    double total_count = 0, largest_count = 0;
    for (size_t i = 0; i < candidates_.size(); ++i) {
      const Candidate& candidate = candidates_[i];
      const Decision& decision = result_.decisions[i];
      const double count = candidate.weight->element_count();
      if (decision.is_quantized()) result_.quantized_element_count += count;
      if (!candidate.is_in_layers || candidate.is_filtered || is_filtered[candidate.group_index]) {
        continue;
      }
      total_count += count;
      if (decision.scheme.format == nullptr) dense_counts[decision.reason] += count;
    }
    for (const auto& [reason, count] : dense_counts) {
      result_.dense_fraction += count / total_count;
      if (count <= largest_count) continue;
      largest_count = count;
      result_.dense_reason = reason;
    }
  }

  void MatchTable() {
    for (size_t i = 0; i < candidates_.size(); ++i) {
      const Candidate& candidate = candidates_[i];
      const Decision& decision = result_.decisions[i];
      const bool is_dense = decision.scheme.format == nullptr;
      if (is_dense && !candidate.is_matrix) continue;
      // A kept stack is in gpt-oss's convention, which has no other kind of weight.
      if ((!is_dense && !CanDescribe(variant_.method, result_.default_scheme, decision.scheme)) ||
          (decision.is_kept && candidate.is_stack != (variant_.method == Method::kGptOss))) {
        result_.is_describable = false;
      }
      const Architecture::Matches& matches = Match(i);
      for (const ConfigPatch* patch : matches.patches) {
        result_.patches.emplace(patch, decision.scheme);
      }
      if (is_dense && !candidate.is_main_network) continue;
      for (const Limit* limit : matches.limits) result_.limits.try_emplace(limit, &candidate);
    }
  }

  const Request& request_;
  const Variant& variant_;
  const std::vector<Candidate>& candidates_ = request_.candidates->weights;
  Assignment result_;
  bool has_mixed_formats_ = false;
};

}  // namespace

std::string Request::GetAffectedTarget(const Limit& limit) const {
  if (!is_portable()) return "";
  if (targets.empty()) {
    if (limit.AppliesTo("transformers")) return "transformers";
    return limit.is_silent() && limit.AppliesTo("vllm") ? "vllm" : "";
  }
  const auto found = std::ranges::find_if(
      targets, [&](const std::string& target) { return limit.AppliesTo(target); });
  return found == targets.end() ? "" : *found;
}

bool IsKeepable(const Request& request, const Candidate& candidate) {
  const Weight& weight = *candidate.weight;
  // Engines rename the modules of prediction layers, so a config group would not match them.
  if (!weight.layout || candidate.is_prediction_layer) return false;
  if (weight.encoding != PlaneEncoding::kNative) return false;
  if (weight.transposed) return weight.layout->format().name == GetGptOssConvention().format;
  return !request.input->is_directory() || (candidate.is_matrix && !candidate.is_stack);
}

Assignment AssignSchemes(const Request& request, const Variant& variant) {
  return SchemeAssigner(request, variant).Assign();
}

}  // namespace narrowcast::checkpoint

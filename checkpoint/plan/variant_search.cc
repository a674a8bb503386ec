#include "checkpoint/plan/variant_search.h"

#include <algorithm>
#include <generator>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "checkpoint/safetensors/file.h"
#include "narrowcast/names.h"

namespace narrowcast::checkpoint {
namespace {

constexpr Block kDefaultFp8Block = kFormats[0].block;
constexpr Block kRowBlock = {1, kMaxBlockDimension};
// With smaller blocks, FP8 scales take more than 1/16 of the size of the codes.
constexpr int64_t kMinBlockDimension = 8;
// The shares of the elements that may stay dense: to keep kDefaultFp8Block, and in any output.
constexpr double kMaxIndivisibleFraction = 0.1;
constexpr double kMaxDenseFraction = 0.5;

// The kinds of weights that a request involves, which determine the variants that differ.
struct RequestTraits {
  bool has_unselected_codes = false;
  bool has_nvfp4_experts = false;
  bool has_stacks = false;
  bool has_fp8 = false;
  bool has_block_fp8 = false;
  bool has_fp4 = false;
};

RequestTraits GetRequestTraits(const Request& request) {
  RequestTraits traits;
  for (const Candidate& candidate : request.candidates->weights) {
    const bool is_selected = candidate.is_selected();
    if (!is_selected && !IsKeepable(request, candidate)) continue;
    const Format& format =
        is_selected ? *request.GetChoice(candidate).format : candidate.weight->layout->format();
    traits.has_unselected_codes |= !is_selected;
    traits.has_stacks |= candidate.split_shape || candidate.is_mergeable;
    traits.has_nvfp4_experts |=
        is_selected && format.has_global_scale() && (candidate.is_expert || candidate.split_shape);
    traits.has_fp8 |= format.element == Dtype::kE4m3;
    traits.has_block_fp8 |= is_selected && format.element == Dtype::kE4m3 && !format.fixed_block;
    traits.has_fp4 |= format.element == Dtype::kE2m1;
  }
  return traits;
}

std::vector<Method> ListMethods(const Request& request) {
  using enum Method;
  const Format& format = *request.choice.format;
  if (format.has_target()) return {kHiFloat};
  if (format.codes_per_byte() == 1) return {format.fixed_block ? kMxfp8 : kFp8, kCompressedTensors};
  if (request.architecture->stack_layout().method == "mxfp4" && !format.has_global_scale()) {
    return {kGptOss, kCompressedTensors};
  }
  return {kCompressedTensors};
}

struct BlockChoices {
  std::vector<Block> blocks;
  double indivisible_fraction = 0;  // The share of the elements that kDefaultFp8Block would skip.
};

BlockChoices ListBlocks(const Request& request, const RequestTraits& traits, Variant variant) {
  if (request.block || !request.is_portable() || !traits.has_block_fp8) {
    return {{request.block.value_or(kDefaultFp8Block)}};
  }
  variant.method = ListMethods(request).front();
  variant.fp8_block = kDefaultFp8Block;
  const double default_count = AssignSchemes(request, variant).quantized_element_count;
  variant.fp8_block = {1, 1};  // This block divides every shape.
  const Assignment complete = AssignSchemes(request, variant);
  if (default_count >= complete.quantized_element_count) return {{kDefaultFp8Block, kRowBlock}};
  const double fraction = 1 - default_count / complete.quantized_element_count;
  if (traits.has_fp4) return {{kRowBlock, kDefaultFp8Block}, fraction};

  int64_t dimension = kDefaultFp8Block.cols;
  for (size_t i = 0; i < complete.decisions.size(); ++i) {
    const Candidate& candidate = request.candidates->weights[i];
    if (!complete.decisions[i].is_quantized()) continue;
    const Shape& shape = candidate.split_shape ? *candidate.split_shape : candidate.shape;
    const int64_t divisor = std::gcd(shape[shape.size() - 2], shape.back());
    if (divisor % kMinBlockDimension == 0) dimension = std::gcd(dimension, divisor);
  }
  if (fraction <= kMaxIndivisibleFraction || dimension == kDefaultFp8Block.cols) {
    return {{kDefaultFp8Block, kRowBlock}, fraction};
  }
  return {{{dimension, dimension}, kRowBlock, kDefaultFp8Block}, fraction};
}

// Returns `preferred`, and then its negation if that can make a difference.
std::vector<bool> ListChoices(bool preferred, bool has_alternative) {
  return has_alternative ? std::vector{preferred, !preferred} : std::vector{preferred};
}

// Yields variants in order of preference, each with BlockChoices::indivisible_fraction.
std::generator<std::pair<Variant, double>> ListVariants(const Request& request) {
  const RequestTraits traits = GetRequestTraits(request);
  const bool is_portable = request.is_portable();
  const bool prefers_split =
      is_portable || !request.architecture->stack_layout().merge ||
      std::ranges::any_of(request.candidates->weights, &Candidate::is_mergeable);
  // Beside weight-only FP4, FP8 is chosen for its accuracy, which FP8 activations would reduce.
  const bool prefers_activations = !traits.has_fp4 || request.options->quantizes_activations;
  const bool may_replace =
      is_portable && traits.has_nvfp4_experts &&
      (request.targets.empty() || std::ranges::contains(request.targets, "transformers"));
  for (const bool keeps : ListChoices(true, traits.has_unselected_codes)) {
    for (const bool replaces : ListChoices(false, may_replace)) {
      for (const bool splits : ListChoices(prefers_split, is_portable && traits.has_stacks)) {
        const auto [blocks, fraction] = ListBlocks(request, traits, {keeps, replaces, splits});
        for (const Block block : blocks) {
          for (const Method method : ListMethods(request)) {
            const bool has_choice = method == Method::kCompressedTensors && traits.has_fp8;
            for (const bool activations :
                 ListChoices(prefers_activations || !has_choice, has_choice)) {
              co_yield {Variant{keeps, replaces, splits, block, method, activations}, fraction};
            }
          }
        }
      }
    }
  }
}

// Returns a sentence for each limit that `assignment` must avoid but meets.
std::vector<std::string> ListViolations(const Request& request, const Assignment& assignment) {
  std::vector<std::string> violations;
  for (const auto& [limit, candidate] : assignment.limits) {
    const std::string loader = request.GetAffectedTarget(*limit);
    if (loader.empty()) continue;
    violations.push_back(absl::StrFormat("%s %s (such as %s)", loader, limit->reason,
                                         Quote(candidate->weight->name)));
  }
  return violations;
}

struct SearchResult {
  // The first acceptable variant, and its BlockChoices::indivisible_fraction.
  std::optional<Assignment> assignment;
  double indivisible_fraction = 0;
  std::string first_violation;  // Of any variant before it.
  // If there is none: the variant without violations that quantizes the most, and the violation of
  // the variant with the minimum violation count.
  std::optional<Assignment> mostly_dense;
  std::vector<std::string> violations;
};

SearchResult SearchVariants(const Request& request) {
  SearchResult result;
  for (const auto& [variant, fraction] : ListVariants(request)) {
    Assignment assignment = AssignSchemes(request, variant);
    if (!assignment.is_describable) continue;
    if (std::vector violations = ListViolations(request, assignment); !violations.empty()) {
      if (result.first_violation.empty()) result.first_violation = violations.front();
      if (result.violations.empty() || violations.size() < result.violations.size()) {
        result.violations = std::move(violations);
      }
    } else if (!request.is_portable() || (assignment.dense_fraction <= kMaxDenseFraction &&
                                          assignment.quantized_element_count > 0)) {
      result.assignment = std::move(assignment);
      result.indivisible_fraction = fraction;
      break;
    } else if (!result.mostly_dense ||
               assignment.quantized_element_count > result.mostly_dense->quantized_element_count) {
      result.mostly_dense = std::move(assignment);
    }
  }
  return result;
}

// Returns the changes to the format flags of `request` for which a variant is acceptable.
std::vector<std::string> ListWorkingFormats(Request request) {
  std::vector<std::string> flags;
  const Format* requested = request.choice.format;
  const bool has_overrides = !request.options->overrides.empty();
  const char* suffix = has_overrides   ? " without --override"
                       : request.block ? " without --block"
                                       : "";
  request.block.reset();
  request.applies_overrides = false;
  for (const char* name : {"nvfp4", "fp4_planar", "block_fp8_f32"}) {
    request.choice = {ParseFormat(name).value(), std::nullopt};
    if (request.options->quantizes_activations && !request.choice.format->has_global_scale()) break;
    if ((request.choice.format != requested || *suffix != 0) &&
        SearchVariants(request).assignment) {
      flags.push_back(absl::StrCat("--format ", name, suffix));
    }
  }
  return flags;
}

// Returns flags that replace those of `request` to serve `loader`, or "" if there are none.
std::string FindRemedy(Request request, const std::string& loader) {
  QuantizationOptions options = *request.options;
  options.allow_unportable = false;
  request.options = &options;
  request.targets = {loader};
  if (request.is_portable() && SearchVariants(request).assignment) return "--target " + loader;
  const std::vector<std::string> formats = ListWorkingFormats(request);
  return formats.empty() ? "" : absl::StrCat("--target ", loader, " ", formats.front());
}

absl::Status MakeRefusal(const Request& request, const SearchResult& result) {
  std::vector<std::string> remedies = ListWorkingFormats(request);
  for (const char* loader : kLoaderNames) {
    const bool is_relevant =
        request.targets.empty() ||
        (request.targets.size() > 1 && std::ranges::contains(request.targets, loader));
    Request single = request;
    single.targets = {loader};
    const auto& verified = request.architecture->GetLoaderInfo(loader).verified;
    const auto& config = request.input->config();
    if (!is_relevant || !SearchVariants(single).assignment) continue;
    const bool is_verified = config && std::ranges::contains(verified, config->model_type);
    remedies.push_back(absl::StrCat(request.targets.empty() ? "" : "only ", "--target ", loader,
                                    is_verified ? "" : " (unverified)"));
  }
  std::string problem = result.violations.empty()
                            ? "one config cannot describe these formats and blocks"
                            : result.violations.front();
  std::string last_resort =
      result.violations.empty() ? "" : "--allow-unportable for another loader";
  if (result.mostly_dense && result.mostly_dense->quantized_element_count > 0) {
    problem = absl::StrFormat("%.0f%% of the layers' weights would stay dense (%s)",
                              100 * result.mostly_dense->dense_fraction,
                              result.mostly_dense->dense_reason);
    last_resort = "--include '*' to convert only the other weights";
  }
  if (!last_resort.empty()) remedies.push_back(last_resort);
  if (remedies.empty()) remedies.emplace_back("another --block or --override");
  return MakeError("cannot write %s: %s; pass %s", request.choice.format->name, problem,
                   absl::StrJoin(remedies, ", or "));
}

void AddVariantNotes(const Request& request, const SearchResult& result,
                     std::vector<std::string>& notes) {
  const Variant& variant = result.assignment->variant;
  const std::string default_block = FormatBlock(kDefaultFp8Block);
  if (!variant.keeps_quantized) {
    notes.push_back(
        absl::StrCat("The quantized weights that are not selected are written dense, because ",
                     result.first_violation.empty() ? "one config cannot describe both formats"
                                                    : result.first_violation,
                     "."));
  }
  if (variant.replaces_nvfp4_experts) {
    notes.push_back(absl::StrCat("The routed experts are in fp4_planar, because ",
                                 result.first_violation,
                                 ". With only --target vllm or sglang, they stay nvfp4."));
  }
  const double percentage = 100 * result.indivisible_fraction;
  if (!request.block && variant.fp8_block != kDefaultFp8Block) {
    const std::string cause =
        percentage > 0
            ? absl::StrFormat("%s does not divide %.1f%% of the weights", default_block, percentage)
            : absl::StrCat("the targets do not read ", default_block, " blocks in this output");
    notes.push_back(
        absl::StrFormat("The block is %s, because %s.", FormatBlock(variant.fp8_block), cause));
  } else if (percentage > 0) {
    notes.push_back(absl::StrFormat(
        "The block stays %s, and the %.1f%% of the weights that it does not divide stay dense.",
        default_block, percentage));
  }
  if (result.assignment->dense_fraction > kMaxIndivisibleFraction) {
    notes.push_back(absl::StrFormat("%.0f%% of the layers' weights stay dense.",
                                    100 * result.assignment->dense_fraction));
  }
}

}  // namespace

absl::StatusOr<Assignment> SelectVariant(const Request& request, std::vector<std::string>& notes) {
  SearchResult result = SearchVariants(request);
  if (!result.assignment && result.mostly_dense) {
    // If nothing can be converted, the report explains more than a refusal would.
    const bool converts_any = result.mostly_dense->quantized_element_count > 0;
    if (converts_any ? !request.options->filter.include.empty() : result.violations.empty()) {
      result.assignment = std::move(result.mostly_dense);
    }
  }
  if (!result.assignment) return MakeRefusal(request, result);
  AddVariantNotes(request, result, notes);
  return *std::move(result.assignment);
}

std::vector<LoaderSupport> PredictLoaderSupport(const Request& request,
                                                const Assignment& assignment) {
  using enum LoaderSupport::Outcome;
  std::vector<LoaderSupport> loaders;
  for (const char* loader : kLoaderNames) {
    const LoaderInfo& info = request.architecture->GetLoaderInfo(loader);
    LoaderSupport& support = loaders.emplace_back(loader, info.version);
    support.is_verified = std::ranges::contains(info.verified, request.input->config()->model_type);
    if (assignment.variant.method == Method::kHiFloat) {
      support.outcome = kFails;
      support.reason = "does not read HiFloat8";
    }
    // An error stops the loader, so it takes precedence over a misreading.
    for (const auto& [limit, candidate] : assignment.limits) {
      if (!limit->AppliesTo(loader) || support.outcome == kFails) continue;
      if (support.outcome == kMisreads && limit->is_silent()) continue;
      support.outcome = limit->is_silent() ? kMisreads : kFails;
      support.reason = limit->reason;
    }
    if (support.outcome != kLoads) support.remedy = FindRemedy(request, loader);
  }
  return loaders;
}

}  // namespace narrowcast::checkpoint

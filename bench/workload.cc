#include "narrowcast/bench/workload.h"

#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <set>
#include <vector>

#include "narrowcast/names.h"
#include "narrowcast/platform/memory_mapping.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::bench {
namespace {

// Consecutive copies of a buffer. Calls cycle through them to avoid cache hits.
struct BufferRing {
  static absl::StatusOr<BufferRing> Create(int64_t bytes, int64_t copy_count, const Spec& spec) {
    const int64_t stride = RoundUp(bytes + spec.offset + 1, kPageBytes);
    NC_ASSIGN_OR_RETURN(MemoryMapping pages, MapAnonymous(stride * copy_count));
    return BufferRing{std::move(pages), stride, copy_count, spec.offset};
  }

  uint8_t* operator[](int64_t index) const { return &pages[index % copy_count * stride + offset]; }

  // Copies the first buffer to all the others.
  void Replicate() const {
    for (int64_t i = 1; i < copy_count; ++i) std::memcpy((*this)[i], (*this)[0], stride - offset);
  }

  std::shared_ptr<uint8_t[]> pages;
  int64_t stride;
  int64_t copy_count;
  int64_t offset;
};

absl::StatusOr<BufferRing> MakeRandomBuffers(Backend& backend, const TensorSpec& tensor,
                                             const Spec& spec, int64_t copy_count) {
  // The period is prime, so rows differ from each other.
  std::vector<double> values(std::min<int64_t>(tensor.elements(), 262139));
  std::mt19937_64 engine(1);
  std::normal_distribution<double> normal(0, spec.sigma);
  for (double& value : values) {
    value = normal(engine);
    if (GetDtypeInfo(tensor.dtype()).kind == DtypeKind::kExponent) value = std::abs(value);
  }
  NC_ASSIGN_OR_RETURN(const auto source,
                      TensorSpec::Create(Dtype::kF64, {std::ssize(values)}, "values"));
  NC_ASSIGN_OR_RETURN(const CastPlan plan, PlanCast(source, tensor.dtype(), {Overflow::kSaturate}));
  NC_ASSIGN_OR_RETURN(BufferRing data, BufferRing::Create(tensor.bytes(), copy_count, spec));
  NC_RETURN_IF_ERROR(backend.Cast(plan, reinterpret_cast<const uint8_t*>(values.data()), data[0]));
  const int64_t period = plan.output.bytes();
  for (int64_t offset = period; offset < tensor.bytes(); offset += period) {
    std::memcpy(data[0] + offset, data[0], std::min(period, tensor.bytes() - offset));
  }
  data.Replicate();
  return data;
}

MutablePlanes GetPlanes(const Layout& layout, uint8_t* data) {
  return {data, data + layout.code_bytes(), data + layout.code_bytes() + layout.scale_bytes()};
}

double GetBytes(const auto& sized) { return static_cast<double>(sized.bytes()); }

absl::StatusOr<Workload> MakeCastWorkload(Backend& backend, const Spec& spec,
                                          const TensorSpec& tensor) {
  NC_ASSIGN_OR_RETURN(const Dtype target, ParseDtype(spec.format));
  NC_ASSIGN_OR_RETURN(const CastPlan plan, PlanCast(tensor, target, {Overflow::kNonfinite}));
  const int64_t copy_count = GetCopyCount(tensor.bytes() + plan.output.bytes());
  NC_ASSIGN_OR_RETURN(const auto input, MakeRandomBuffers(backend, tensor, spec, copy_count));
  NC_ASSIGN_OR_RETURN(const auto output, BufferRing::Create(plan.output.bytes(), copy_count, spec));
  output.Replicate();
  return Workload{{static_cast<double>(tensor.elements()), GetBytes(tensor), GetBytes(plan.output)},
                  [=, &backend, index = 0]() mutable {
                    ++index;
                    return backend.Cast(plan, input[index], output[index]);
                  }};
}

absl::StatusOr<Workload> MakeLinearWorkload(Backend& backend, const Spec& spec,
                                            const Layout& layout, const Planes& planes) {
  auto banks = std::make_shared<std::vector<std::unique_ptr<Bank>>>(GetCopyCount(layout.bytes()));
  for (auto& bank : *banks) {
    NC_ASSIGN_OR_RETURN(bank, backend.Load(layout, planes));
  }
  NC_ASSIGN_OR_RETURN(const auto activations,
                      TensorSpec::Create(spec.dtype, {spec.m, layout.grid().cols}, "activations"));
  NC_ASSIGN_OR_RETURN(const LinearPlan plan, PlanLinear(activations, layout));
  NC_ASSIGN_OR_RETURN(const auto input, MakeRandomBuffers(backend, activations, spec, 1));
  NC_ASSIGN_OR_RETURN(const auto output, BufferRing::Create(plan.output.bytes(), 1, spec));
  const auto element_count = static_cast<double>(layout.grid().element_count());
  const Cost cost = {element_count, GetBytes(layout) + GetBytes(activations), GetBytes(plan.output),
                     2 * element_count * spec.m};
  return Workload{cost, [=, &backend, index = 0UZ]() mutable {
                    const Bank& bank = *(*banks)[++index % banks->size()];
                    return backend.Linear(bank, {{&plan, input[0], nullptr, output[0]}});
                  }};
}

using BankCopies = std::vector<std::unique_ptr<Bank>>;

absl::StatusOr<TensorSpec> MakeStackSpec(const Spec& spec, Shape shape) {
  if (spec.experts > 0) shape.insert(shape.begin(), spec.experts);
  return TensorSpec::Create(spec.dtype, shape, "the case");
}

// Loads `copy_count` banks, in which every expert is the same random matrix of shape `shape`.
absl::StatusOr<BankCopies> LoadProjection(Backend& backend, const Spec& spec, const Shape& shape,
                                          const Layout& layout, int64_t copy_count) {
  NC_ASSIGN_OR_RETURN(const auto matrix, TensorSpec::Create(spec.dtype, shape, "the case"));
  NC_ASSIGN_OR_RETURN(const QuantizePlan plan, PlanQuantize(matrix, spec.format, spec.settings));
  Spec scaled = spec;  // Keeps the magnitude of the outputs close to that of the inputs.
  scaled.sigma = 1 / std::sqrt(static_cast<double>(shape[1]));
  NC_ASSIGN_OR_RETURN(const auto dense, MakeRandomBuffers(backend, matrix, scaled, 1));
  NC_ASSIGN_OR_RETURN(const auto packed, BufferRing::Create(layout.bytes(), 1, spec));
  const MutablePlanes planes = GetPlanes(layout, packed[0]);
  NC_RETURN_IF_ERROR(backend.Quantize(plan, dense[0], planes));
  for (const auto& [plane, bytes] : {std::pair(planes.codes, plan.layout.code_bytes()),
                                     {planes.scales, plan.layout.scale_bytes()},
                                     {planes.global_scales, plan.layout.global_scale_bytes()}}) {
    for (int64_t i = 1; i < spec.experts; ++i) std::memcpy(plane + i * bytes, plane, bytes);
  }
  BankCopies banks(copy_count);
  for (auto& bank : banks) {
    NC_ASSIGN_OR_RETURN(bank, backend.Load(layout, planes));
  }
  return banks;
}

absl::StatusOr<Workload> MakeMlpWorkload(Backend& backend, const Spec& spec) {
  const int64_t hidden = spec.shape[0];
  const int64_t intermediate = spec.shape[1];
  NC_ASSIGN_OR_RETURN(const auto down_spec, MakeStackSpec(spec, {hidden, intermediate}));
  NC_ASSIGN_OR_RETURN(const auto up_spec, MakeStackSpec(spec, {2 * intermediate, hidden}));
  NC_ASSIGN_OR_RETURN(const auto down, PlanQuantize(down_spec, spec.format, spec.settings));
  NC_ASSIGN_OR_RETURN(const auto up, PlanQuantize(up_spec, spec.format, spec.settings));
  const int64_t weight_bytes = up.layout.bytes() + down.layout.bytes();
  const int64_t copy_count = GetCopyCount(weight_bytes);
  const auto banks = std::make_shared<Projections<BankCopies>>();
  NC_ASSIGN_OR_RETURN(
      banks->up, LoadProjection(backend, spec, {2 * intermediate, hidden}, up.layout, copy_count));
  NC_ASSIGN_OR_RETURN(
      banks->down, LoadProjection(backend, spec, {hidden, intermediate}, down.layout, copy_count));

  NC_ASSIGN_OR_RETURN(const auto activations,
                      TensorSpec::Create(spec.dtype, {spec.m, hidden}, "activations"));
  NC_ASSIGN_OR_RETURN(const auto input, MakeRandomBuffers(backend, activations, spec, 1));
  NC_ASSIGN_OR_RETURN(const auto output, BufferRing::Create(activations.bytes(), 1, spec));
  MlpSettings settings;
  NC_ASSIGN_OR_RETURN(const auto weight_spec,
                      TensorSpec::Create(Dtype::kF32, {spec.m, spec.top_k}, "routing_weights"));
  NC_ASSIGN_OR_RETURN(const auto weights, MakeRandomBuffers(backend, weight_spec, spec, 1));
  if (spec.experts > 0) {
    settings.routing_weights = weight_spec;
    NC_ASSIGN_OR_RETURN(settings.experts,
                        TensorSpec::Create(Dtype::kI32, weight_spec.shape(), "experts"));
  }
  std::vector<MlpPlan> plans;
  double used_expert_count = 0;
  for (const std::vector<int32_t>& routing : MakeRoutings(spec)) {
    settings.expert_data = reinterpret_cast<const uint8_t*>(routing.data());
    NC_ASSIGN_OR_RETURN(
        MlpPlan plan,
        PlanMlp(activations, {.gate_up = &up.layout, .down = &down.layout}, settings));
    plans.push_back(std::move(plan));
    used_expert_count += static_cast<double>(std::set(std::from_range, routing).size());
  }
  const double used_fraction =
      spec.experts == 0 ? 1 : used_expert_count / static_cast<double>(plans.size() * spec.experts);
  const double expert_elements = 3 * static_cast<double>(hidden * intermediate);
  const Cost cost = {used_fraction * static_cast<double>(up_spec.elements() + down_spec.elements()),
                     used_fraction * static_cast<double>(weight_bytes) + GetBytes(activations),
                     GetBytes(activations), 2 * expert_elements * spec.m * spec.top_k};
  return Workload{cost, [=, &backend, index = 0UZ]() mutable {
                    const size_t copy = ++index % copy_count;
                    return backend.Mlp(
                        {.up = banks->up[copy].get(), .down = banks->down[copy].get()},
                        {{&plans[index % plans.size()], input[0], weights[0], {}, output[0]}});
                  }};
}

}  // namespace

std::vector<std::vector<int32_t>> MakeRoutings(const Spec& spec) {
  if (spec.experts == 0) return {{}};
  // A prime count pairs each routing with each copy of the weights.
  constexpr int kRoutingCount = 127;
  std::vector<std::vector<int32_t>> routings(kRoutingCount);
  std::vector<int32_t> experts(spec.experts);
  std::ranges::iota(experts, 0);
  std::mt19937_64 engine(1);
  for (std::vector<int32_t>& routing : routings) {
    for (int64_t row = 0; row < spec.m; ++row) {
      std::ranges::sample(experts, std::back_inserter(routing), spec.top_k, engine);
    }
  }
  return routings;
}

absl::StatusOr<Workload> MakeWorkload(Backend& backend, const Spec& spec) {
  NC_ASSIGN_OR_RETURN(const auto tensor, TensorSpec::Create(spec.dtype, spec.shape, "the case"));
  if (spec.call == Call::kCast) return MakeCastWorkload(backend, spec, tensor);
  if (spec.call == Call::kMlp) return MakeMlpWorkload(backend, spec);

  NC_ASSIGN_OR_RETURN(const QuantizePlan plan, PlanQuantize(tensor, spec.format, spec.settings));
  const Layout& layout = plan.layout;
  const int64_t copy_count =
      spec.call == Call::kLinear ? 1 : GetCopyCount(tensor.bytes() + layout.bytes());
  NC_ASSIGN_OR_RETURN(const auto dense, MakeRandomBuffers(backend, tensor, spec, copy_count));
  NC_ASSIGN_OR_RETURN(const auto packed, BufferRing::Create(layout.bytes(), copy_count, spec));
  const MutablePlanes planes = GetPlanes(layout, packed[0]);
  NC_RETURN_IF_ERROR(backend.Quantize(plan, dense[0], planes));
  packed.Replicate();
  if (spec.call == Call::kLinear) return MakeLinearWorkload(backend, spec, layout, planes);

  const auto element_count = static_cast<double>(tensor.elements());
  if (spec.call == Call::kQuantize) {
    auto run = [=, &backend, index = 0]() mutable {
      ++index;
      return backend.Quantize(plan, dense[index], GetPlanes(plan.layout, packed[index]));
    };
    return Workload{{element_count, GetBytes(tensor), GetBytes(layout)}, run};
  }
  NC_ASSIGN_OR_RETURN(const DequantizePlan dequantize_plan, PlanDequantize(layout, spec.dtype));
  auto run = [=, &backend, index = 0]() mutable {
    ++index;
    return backend.Dequantize(dequantize_plan, GetPlanes(layout, packed[index]), dense[index]);
  };
  return Workload{{element_count, GetBytes(layout), GetBytes(tensor)}, run};
}

}  // namespace narrowcast::bench

// The handler of PlanarLinear. A call runs inline, batched or on a worker, depending on its size.
#include <algorithm>
#include <optional>
#include <utility>

#include "narrowcast/names.h"
#include "narrowcast/plan.h"
#include "narrowcast/status_macros.h"
#include "narrowcast/wire/messages.h"
#include "server/handlers/bank_reference.h"
#include "server/handlers/handler.h"
#include "server/handlers/payload_resolver.h"
#include "server/scheduling/row_slices.h"

namespace narrowcast::server {
namespace {

absl::StatusOr<LinearPlan> ReadLinearPlan(const HandlerContext& context,
                                          const v1::PlanarLinearRequest& request,
                                          const Layout& weights, PayloadResolver& resolver) {
  NC_ASSIGN_OR_RETURN(const TensorSpec input, wire::ReadSpec(request.activations(), "activations"));
  LinearSettings settings;
  if (!request.dtype().empty()) {
    NC_ASSIGN_OR_RETURN(settings.output, ParseDtype(request.dtype()));
  }
  if (request.has_bias()) {
    NC_ASSIGN_OR_RETURN(settings.bias, wire::ReadSpec(request.bias(), "bias"));
  }
  if (request.has_experts()) {
    NC_ASSIGN_OR_RETURN(settings.experts, wire::ReadSpec(request.experts(), "experts"));
  }
  NC_ASSIGN_OR_RETURN(InputBuffer experts, resolver.AddExperts(request.experts()));
  settings.expert_data = experts.data();
  NC_ASSIGN_OR_RETURN(LinearPlan plan, PlanLinear(input, weights, settings));
  NC_RETURN_IF_ERROR(CheckElementCount(context.options, input.elements(), "activations"));
  NC_RETURN_IF_ERROR(CheckElementCount(context.options, weights.grid().element_count(), "weights"));
  NC_RETURN_IF_ERROR(CheckElementCount(context.options, plan.output.elements(), "output"));
  return plan;
}

// Returns std::nullopt for inline weights.
absl::StatusOr<std::optional<BankReference>> FindLinearBank(
    const HandlerContext& context, const v1::PlanarLinearRequest& request) {
  constexpr auto kKind = BankReference::Kind::kWeights;
  if (request.has_name()) {
    return BankReference::FindByName(context, request.name(), request.expected_bank_id(), kKind,
                                     "name");
  }
  if (!request.expected_bank_id().empty()) {
    return absl::InvalidArgumentError("expected_bank_id applies only to name, which is not set");
  }
  if (request.has_bank()) return BankReference::FindById(context, request.bank(), kKind, "bank");
  if (request.has_weights()) return std::optional<BankReference>();
  return absl::InvalidArgumentError("name, bank or weights must be set, got none of them");
}

// Loads the weights unless they are resident. The result keeps a resident bank from eviction.
absl::StatusOr<std::shared_ptr<const Bank>> AcquireBank(Backend& backend,
                                                        std::optional<BankReference>& reference,
                                                        const Layout& layout,
                                                        InputPlanes& inline_weights) {
  if (!reference) return backend.Load(layout, inline_weights.planes());
  NC_RETURN_IF_ERROR(reference->Load());
  return std::shared_ptr<const Bank>(reference->handle(), reference->handle()->weights());
}

absl::StatusOr<WorkItem> MakeLinearWorkItem(const HandlerContext& context,
                                            v1::PlanarLinearRequest& request,
                                            v1::PlanarLinearResponse& response,
                                            const Layout& layout,
                                            const std::optional<BankReference>& reference) {
  PayloadResolver resolver(context);
  NC_ASSIGN_OR_RETURN(InputPlanes weights, resolver.AddInput(request.weights()));
  NC_ASSIGN_OR_RETURN(LinearPlan plan, ReadLinearPlan(context, request, layout, resolver));
  NC_ASSIGN_OR_RETURN(InputBuffer activations,
                      resolver.AddInput(request.activations(), "activations.data_place"));
  NC_ASSIGN_OR_RETURN(InputBuffer bias, resolver.AddInput(request.bias(), "bias.data_place"));
  NC_ASSIGN_OR_RETURN(OutputBuffer output,
                      resolver.AddOutput(plan.output.bytes(), request.output_place()));

  const int64_t row_count = plan.rows * plan.top_k;
  const int64_t element_count = std::max(
      {layout.grid().element_count(), plan.output.elements(), plan.rows * layout.grid().cols});
  const int64_t slice_count = CountLinearSlices(plan, layout.grid(), context.is_cpu);
  WorkItem item = resolver.MakeWorkItem();
  item.reserved_bytes += std::ssize(plan.experts) * int64_t{sizeof(int32_t)};
  auto prepare = [=, &response, plan = std::move(plan)]() mutable {
    return LinearCall{&plan, activations.data(), bias.data(),
                      output.AttachToTensor(plan.output, response.mutable_output())};
  };
  const bool is_resident = reference && reference->handle();
  if (is_resident && IsSmallCall(row_count)) {
    SetSmallTask(context, {{.banks = {.up = reference->handle()}}, row_count, std::move(prepare)},
                 layout.grid().rows * layout.grid().cols, item);
    return item;
  }
  if (!reference) item.reserved_bytes += context.backend.GetBankBytes(layout);
  auto run_slice = [=, &context, reference = reference, prepare = std::move(prepare),
                    slice_index = int64_t{0}, bank = std::shared_ptr<const Bank>(),
                    call = LinearCall{}]() mutable -> absl::Status {
    if (slice_index == 0) {
      NC_ASSIGN_OR_RETURN(bank, AcquireBank(context.backend, reference, layout, weights));
      call = prepare();
    }
    return RunLinearSlice(context.backend, *bank, call, slice_index++, slice_count);
  };
  // A tiny task must not read a checkpoint, or wait for another call that does.
  item.task = MakeWorkerTask(reference && !is_resident ? INT64_MAX : element_count,
                             std::move(run_slice), slice_count);
  return item;
}

absl::StatusOr<WorkItem> ValidateLinear(const HandlerContext& context,
                                        v1::PlanarLinearRequest& request,
                                        v1::PlanarLinearResponse& response) {
  NC_ASSIGN_OR_RETURN(const std::optional<BankReference> bank, FindLinearBank(context, request));
  if (!bank) {
    NC_ASSIGN_OR_RETURN(const Layout layout, wire::ReadCheckedLayout(request.weights()));
    return MakeLinearWorkItem(context, request, response, layout, bank);
  }
  absl::StatusOr<WorkItem> item =
      MakeLinearWorkItem(context, request, response, *bank->layout(), bank);
  if (!item.ok()) return ReportInvalidRequest(item.status(), {&bank, 1});
  return item;
}

}  // namespace

std::unique_ptr<Handler> MakeLinearHandler(const HandlerContext& context) {
  return MakeUnaryHandler(context, ValidateLinear);
}

}  // namespace narrowcast::server

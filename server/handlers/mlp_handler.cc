// The handler of Mlp. A call runs inline, batched or on a worker, depending on its size.
#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "absl/strings/str_format.h"
#include "narrowcast/element_error.h"
#include "narrowcast/mlp_plan.h"
#include "narrowcast/names.h"
#include "narrowcast/status_macros.h"
#include "narrowcast/wire/messages.h"
#include "server/handlers/bank_reference.h"
#include "server/handlers/handler.h"
#include "server/handlers/payload_resolver.h"
#include "server/scheduling/row_slices.h"

namespace narrowcast::server {
namespace {

// The fields of one projection, in the request and in the arguments of PlanMlp.
struct ProjectionFields {
  bool (v1::MlpRequest::*has_weights)() const;
  const v1::BankReference& (v1::MlpRequest::*weights)() const;
  bool (v1::MlpRequest::*has_bias)() const;
  const v1::Bias& (v1::MlpRequest::*bias)() const;
  const Layout* MlpLayouts::* layout;
  std::optional<TensorSpec> MlpSettings::* bias_spec;
  const char* name;
  const char* bias_name;
  const char* bias_slice_name;
};

enum ProjectionIndex : uint8_t { kGateUp, kGate, kUp, kDown, kProjectionCount };

constexpr std::array<ProjectionFields, kProjectionCount> kProjectionFields = {{
    {&v1::MlpRequest::has_gate_up, &v1::MlpRequest::gate_up, &v1::MlpRequest::has_gate_up_bias,
     &v1::MlpRequest::gate_up_bias, &MlpLayouts::gate_up, &MlpSettings::gate_up_bias, "gate_up",
     "gate_up_bias", "gate_up_bias.tensor.data_place"},
    {&v1::MlpRequest::has_gate, &v1::MlpRequest::gate, &v1::MlpRequest::has_gate_bias,
     &v1::MlpRequest::gate_bias, &MlpLayouts::gate, &MlpSettings::gate_bias, "gate", "gate_bias",
     "gate_bias.tensor.data_place"},
    {&v1::MlpRequest::has_up, &v1::MlpRequest::up, &v1::MlpRequest::has_up_bias,
     &v1::MlpRequest::up_bias, &MlpLayouts::up, &MlpSettings::up_bias, "up", "up_bias",
     "up_bias.tensor.data_place"},
    {&v1::MlpRequest::has_down, &v1::MlpRequest::down, &v1::MlpRequest::has_down_bias,
     &v1::MlpRequest::down_bias, &MlpLayouts::down, &MlpSettings::down_bias, "down", "down_bias",
     "down_bias.tensor.data_place"},
}};

// A validated call. Its task owns it, so that the banks are released before the response is sent.
class MlpOperation {
 public:
  MlpOperation(const HandlerContext& context, const v1::MlpRequest& request,
               v1::MlpResponse& response)
      : context_(context), request_(request), response_(response) {}

  absl::Status FindBanks();
  absl::Status CreatePlan(PayloadResolver& resolver);
  // Returns the work item for an `operation` whose two previous methods have succeeded.
  static WorkItem MakeWorkItem(std::unique_ptr<MlpOperation> operation,
                               const PayloadResolver& resolver);

  std::span<const std::optional<BankReference>> banks() const { return banks_; }

 private:
  absl::Status AddProjection(size_t index, PayloadResolver& resolver, MlpLayouts& layouts,
                             MlpSettings& settings);
  absl::Status CheckBanksFit() const;
  absl::Status RunNextSlice(int64_t slice_count);
  MlpCall PrepareCall();

  // Returns `get(index)` for each projection of the backend's call.
  template <typename Getter>
  auto MapProjections(const Getter& get) const {
    return Projections{get(kGate), get(banks_[kGateUp] ? kGateUp : kUp), get(kDown)};
  }
  Projections<BankStore::Handle> GetHandles() const {
    return MapProjections(
        [&](size_t index) { return banks_[index] ? banks_[index]->handle() : nullptr; });
  }

  const HandlerContext& context_;
  const v1::MlpRequest& request_;
  v1::MlpResponse& response_;
  // The weights by ProjectionIndex, and then the biases.
  std::array<std::optional<BankReference>, size_t{2} * kProjectionCount> banks_;
  std::array<InputBuffer, kProjectionCount> bias_tensors_;
  InputBuffer activations_;
  InputBuffer routing_weights_;
  OutputBuffer output_;
  std::optional<MlpPlan> plan_;
  MlpCall call_{};
  int64_t next_slice_index_ = 0;
};

absl::Status MlpOperation::FindBanks() {
  for (size_t i = 0; i < kProjectionCount; ++i) {
    const ProjectionFields& fields = kProjectionFields[i];
    if ((request_.*fields.has_weights)()) {
      NC_ASSIGN_OR_RETURN(banks_[i],
                          BankReference::Find(context_, (request_.*fields.weights)(),
                                              BankReference::Kind::kWeights, fields.name));
    }
    if (const v1::Bias& bias = (request_.*fields.bias)(); bias.has_bank()) {
      NC_ASSIGN_OR_RETURN(
          banks_[kProjectionCount + i],
          BankReference::Find(context_, bias.bank(), BankReference::Kind::kBias, fields.bias_name));
    }
  }
  return absl::OkStatus();
}

absl::Status MlpOperation::AddProjection(size_t index, PayloadResolver& resolver,
                                         MlpLayouts& layouts, MlpSettings& settings) {
  const ProjectionFields& fields = kProjectionFields[index];
  if (banks_[index]) {
    layouts.*fields.layout = banks_[index]->layout();
    NC_RETURN_IF_ERROR(CheckElementCount(
        context_.options, banks_[index]->layout()->grid().element_count(), fields.name));
  }
  const v1::Bias& bias = (request_.*fields.bias)();
  if (bias.has_bank()) {
    settings.*fields.bias_spec = *banks_[kProjectionCount + index]->bias_spec();
  } else if (bias.has_tensor()) {
    NC_ASSIGN_OR_RETURN(settings.*fields.bias_spec,
                        wire::ReadSpec(bias.tensor(), fields.bias_name));
    NC_ASSIGN_OR_RETURN(bias_tensors_[index],
                        resolver.AddInput(bias.tensor(), fields.bias_slice_name));
  } else if ((request_.*fields.has_bias)()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s needs a tensor or a bank", fields.bias_name));
  }
  return absl::OkStatus();
}

absl::Status MlpOperation::CreatePlan(PayloadResolver& resolver) {
  NC_ASSIGN_OR_RETURN(const TensorSpec input,
                      wire::ReadSpec(request_.activations(), "activations"));
  MlpLayouts layouts;
  MlpSettings settings{.activation = request_.activation(), .interleaved = request_.interleaved()};
  if (request_.has_alpha()) settings.alpha = request_.alpha();
  if (request_.has_up_offset()) settings.up_offset = request_.up_offset();
  if (request_.has_limit()) settings.limit = request_.limit();
  if (!request_.dtype().empty()) {
    NC_ASSIGN_OR_RETURN(settings.output, ParseDtype(request_.dtype()));
  }
  for (size_t i = 0; i < kProjectionCount; ++i) {
    NC_RETURN_IF_ERROR(AddProjection(i, resolver, layouts, settings));
  }
  if (request_.has_routing_weights()) {
    NC_ASSIGN_OR_RETURN(settings.routing_weights,
                        wire::ReadSpec(request_.routing_weights(), "routing_weights"));
  }
  if (request_.has_experts()) {
    NC_ASSIGN_OR_RETURN(settings.experts, wire::ReadSpec(request_.experts(), "experts"));
  }
  NC_ASSIGN_OR_RETURN(InputBuffer experts, resolver.AddExperts(request_.experts()));
  settings.expert_data = experts.data();
  NC_ASSIGN_OR_RETURN(plan_, PlanMlp(input, layouts, settings));
  NC_RETURN_IF_ERROR(CheckElementCount(context_.options, input.elements(), "activations"));
  NC_RETURN_IF_ERROR(CheckElementCount(context_.options, plan_->output.elements(), "output"));
  NC_ASSIGN_OR_RETURN(activations_,
                      resolver.AddInput(request_.activations(), "activations.data_place"));
  NC_ASSIGN_OR_RETURN(routing_weights_,
                      resolver.AddInput(request_.routing_weights(), "routing_weights.data_place"));
  NC_ASSIGN_OR_RETURN(output_, resolver.AddOutput(plan_->output.bytes(), request_.output_place()));
  return absl::OkStatus();
}

// The call's own banks are not evicted while it loads the others, so such a shortage is permanent.
absl::Status MlpOperation::CheckBanksFit() const {
  int64_t total_bytes = 0;
  for (const std::optional<BankReference>& bank : banks_) {
    if (bank)
      total_bytes += std::max(bank->GetResidentBytes(context_.backend), BankStore::kMinBytes);
  }
  if (total_bytes <= context_.banks.capacity_bytes()) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the call's banks need %d bytes of bank memory together, over the limit of %d; raise "
      "--bank-memory",
      total_bytes, context_.banks.capacity_bytes()));
}

MlpCall MlpOperation::PrepareCall() {
  const auto get_bias = [this](size_t index) -> const uint8_t* {
    const std::optional<BankReference>& bank = banks_[kProjectionCount + index];
    return bank ? bank->handle()->bias()->data.data() : bias_tensors_[index].data();
  };
  return {&*plan_, activations_.data(), routing_weights_.data(), MapProjections(get_bias),
          output_.AttachToTensor(plan_->output, response_.mutable_output())};
}

absl::Status MlpOperation::RunNextSlice(int64_t slice_count) {
  if (next_slice_index_ == 0) {
    for (std::optional<BankReference>& bank : banks_) {
      const absl::Status status = bank ? bank->Load() : absl::OkStatus();
      if (IsBusy(status)) NC_RETURN_IF_ERROR(CheckBanksFit());
      NC_RETURN_IF_ERROR(status);
    }
    call_ = PrepareCall();
  }
  const auto get_weights = [this](size_t index) {
    return banks_[index] ? banks_[index]->handle()->weights() : nullptr;
  };
  return RunMlpSlice(context_.backend, MapProjections(get_weights), call_, next_slice_index_++,
                     slice_count);
}

// Each term has f32 gate, up and hidden values, and the CPU backend holds at most 64 MiB of them.
// The second limit keeps every valid call admissible.
int64_t EstimateMlpScratchBytes(const HandlerContext& context, const Grid& down,
                                int64_t term_count) {
  const int64_t max_bytes = std::min<int64_t>(64 << 20, context.options.work_memory_bytes / 8);
  const int64_t term_bytes = (std::max(2 * down.cols, down.rows) + down.cols) * 4;
  return term_count < max_bytes / term_bytes ? term_count * term_bytes : max_bytes;
}

WorkItem MlpOperation::MakeWorkItem(std::unique_ptr<MlpOperation> operation,
                                    const PayloadResolver& resolver) {
  const HandlerContext& context = operation->context_;
  const MlpPlan& plan = *operation->plan_;
  const auto& banks = operation->banks_;
  const Grid& down = banks[kDown]->layout()->grid();
  const int64_t input_cols = banks[banks[kGateUp] ? kGateUp : kUp]->layout()->grid().cols;
  const int64_t row_count = plan.rows * std::max<int64_t>(plan.top_k, 1);
  const bool are_resident = std::ranges::all_of(
      banks, [](const std::optional<BankReference>& bank) { return !bank || bank->handle(); });

  WorkItem item = resolver.MakeWorkItem();
  item.reserved_bytes += std::ssize(plan.experts) * int64_t{sizeof(int32_t)};
  if (are_resident && IsSmallCall(row_count)) {
    BatchTarget target{operation->GetHandles(), plan.gate_layout, plan.activation};
    auto prepare = [operation = std::move(operation)] { return operation->PrepareCall(); };
    SetSmallTask(context, {std::move(target), row_count, std::move(prepare)},
                 CountMlpRowMultiplyAdds(plan, down, input_cols), item);
    return item;
  }
  const int64_t slice_count = CountMlpSlices(plan, down, input_cols, context.is_cpu);
  if (context.is_cpu) {
    item.reserved_bytes += EstimateMlpScratchBytes(context, down, CeilDiv(row_count, slice_count));
  }
  auto run_slice = [operation = std::move(operation), slice_count] {
    return operation->RunNextSlice(slice_count);
  };
  item.task = WorkerTask{.run = std::move(run_slice), .slice_count = slice_count};
  return item;
}

absl::StatusOr<WorkItem> ValidateMlp(const HandlerContext& context, v1::MlpRequest& request,
                                     v1::MlpResponse& response) {
  auto operation = std::make_unique<MlpOperation>(context, request, response);
  // The lookup is repeated after a concurrent reload, so that all names refer to one checkpoint.
  for (std::shared_ptr<NamedBankLoader> loader, current = context.weights.GetLoader();
       loader != current; loader = std::exchange(current, context.weights.GetLoader())) {
    NC_RETURN_IF_ERROR(operation->FindBanks());
  }
  PayloadResolver resolver(context);
  if (absl::Status status = operation->CreatePlan(resolver); !status.ok()) {
    return ReportInvalidRequest(std::move(status), operation->banks());
  }
  return MlpOperation::MakeWorkItem(std::move(operation), resolver);
}

}  // namespace

std::unique_ptr<Handler> MakeMlpHandler(const HandlerContext& context) {
  return MakeUnaryHandler(context, ValidateMlp);
}

}  // namespace narrowcast::server

#include "mlp.h"

#include "mlp_params.h"
#include "multiply.h"
#include "narrowcast/mlp_groups.h"
#include "narrowcast/status_macros.h"

namespace narrowcast::cuda {
namespace {

// Each group reads its experts' weights once, so large groups are faster.
constexpr int64_t kMaxSlotBytes = int64_t{256} << 20;

absl::Status EnqueueGroup(Workspace& workspace, const Projections<const Bank*>& banks,
                          MlpParams params, const MlpGroup& group) {
  const Workspace::Scope scope(workspace);
  const auto multiply = [&](const Bank* bank, absl::Span<const LinearRow> rows) {
    if (rows.empty()) return absl::OkStatus();
    return Multiply(workspace, static_cast<const DeviceBank&>(*bank), rows);
  };
  params.slots.count = std::ssize(group.slots);
  params.sum_count = std::ssize(group.sums);
  if (!group.slots.empty()) {
    NC_ASSIGN_OR_RETURN(params.slot_infos, workspace.UploadTable(group.slots));
  }
  NC_ASSIGN_OR_RETURN(params.sums, workspace.UploadTable(group.sums));
  NC_RETURN_IF_ERROR(multiply(banks.gate, group.rows.gate));
  NC_RETURN_IF_ERROR(multiply(banks.up, group.rows.up));
  NC_RETURN_IF_ERROR(workspace.gpu().ToStatus(ActivateSlots(params, workspace.stream())));
  NC_RETURN_IF_ERROR(multiply(banks.down, group.rows.down));
  return workspace.gpu().ToStatus(SumSlots(params, workspace.stream()));
}

}  // namespace

absl::Status EnqueueMlp(Workspace& workspace, const Projections<const Bank*>& banks,
                        absl::Span<const MlpCall> calls) {
  if (calls.empty()) return absl::OkStatus();
  const Workspace::Scope scope(workspace);
  const MlpPlan& plan = *calls.front().plan;
  MlpParams params = {plan.activation, plan.gate_layout, PlanMlpSlots(banks, calls, kMaxSlotBytes)};
  NC_ASSIGN_OR_RETURN(params.scratch, workspace.Allocate(params.slots.total_bytes()));
  return ForEachMlpGroup(banks, calls, params.slots, params.scratch, [&](const MlpGroup& group) {
    return EnqueueGroup(workspace, banks, params, group);
  });
}

}  // namespace narrowcast::cuda

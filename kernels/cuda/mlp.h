// Composes Mlp from grouped multiplications and elementwise kernels.
#pragma once

#include "absl/types/span.h"
#include "narrowcast/backend.h"
#include "workspace.h"

namespace narrowcast::cuda {

// Enqueues the calls, whose buffers are device memory. Each step covers all calls and experts.
absl::Status EnqueueMlp(Workspace& workspace, const Projections<const Bank*>& banks,
                        absl::Span<const MlpCall> calls);

}  // namespace narrowcast::cuda

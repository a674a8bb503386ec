// Selects the kernel and launch shape of a multiplication. The selection never affects the result.
#pragma once

#include "absl/types/span.h"
#include "device_bank.h"
#include "narrowcast/linear_rows.h"
#include "workspace.h"

namespace narrowcast::cuda {

// Enqueues `rows`, which are sorted by matrix and refer to device memory, as one grouped
// multiplication.
absl::Status Multiply(Workspace& workspace, const DeviceBank& bank,
                      absl::Span<const LinearRow> rows);

}  // namespace narrowcast::cuda

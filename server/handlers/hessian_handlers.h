// The parts of the Hessian handlers that Quantize shares.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "server/handlers/handler.h"

namespace narrowcast::server {

// Fails with NOT_FOUND unless `id` is a resident Hessian.
absl::StatusOr<BankStore::Handle> FindHessian(const HandlerContext& context, const std::string& id);

}  // namespace narrowcast::server

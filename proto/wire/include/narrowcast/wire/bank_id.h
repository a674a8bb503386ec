// The content hashes that the schema defines under `Bank.id` and `Hessian.id`.
#pragma once

#include <cstdint>
#include <string>

#include "narrowcast/calibrated_plan.h"
#include "narrowcast/layout.h"

namespace narrowcast::wire {

std::string ComputeBankId(const Layout& layout, const Planes& planes);
std::string ComputeBankId(const TensorSpec& bias, const uint8_t* data);
std::string ComputeHessianId(const HessianPlan& plan, const uint8_t* data);

}  // namespace narrowcast::wire

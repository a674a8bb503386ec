// Accumulates the sums of Linear and Mlp, and derives their error bounds.
#pragma once

#include "narrowcast/reference.h"

namespace narrowcast::reference {

void AddTerm(double a, double b, Sum& sum);

double GetTolerance(const Sum& sum, Bound bound);

// Rounds to f32, bf16 or f16. Overflow gives Inf.
double RoundToDtype(double x, Dtype dtype);

}  // namespace narrowcast::reference

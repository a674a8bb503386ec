#include "kernels/solver/eigen/prelude.h"

#if HWY_TARGETS & HWY_AVX2
#pragma GCC target("avx2,fma")
#define Eigen EigenAvx2
#include "kernels/solver/eigen/kernels-inl.h"

constinit const narrowcast::solver::MatrixKernels narrowcast::solver::kAvx2MatrixKernels =
    kEigenKernels;
#endif

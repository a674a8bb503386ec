#include "kernels/solver/eigen/prelude.h"

// Highway assigns the bits below HWY_AVX2 to the AVX-512 targets.
#if HWY_TARGETS & (HWY_AVX2 - 1)
#pragma GCC target("avx2,fma,avx512f,avx512dq,avx512vl")
#define Eigen EigenAvx512
#include "kernels/solver/eigen/kernels-inl.h"

constinit const narrowcast::solver::MatrixKernels narrowcast::solver::kAvx512MatrixKernels =
    kEigenKernels;
#endif

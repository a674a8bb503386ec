#include "kernels/solver/eigen/prelude.h"

// Highway assigns the bits above HWY_AVX2 to SSE and to the other architectures.
#if HWY_TARGETS >= 2 * HWY_AVX2
#define Eigen EigenBaseline
#include "kernels/solver/eigen/kernels-inl.h"

constinit const narrowcast::solver::MatrixKernels narrowcast::solver::kBaselineMatrixKernels =
    kEigenKernels;
#endif

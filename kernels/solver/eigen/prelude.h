// Each source file in this directory compiles Eigen for one instruction set. The linker keeps one
// copy of an inline function, so no function that uses those instructions may be shared with
// another file. Each file therefore renames the namespace Eigen, and includes this header, with the
// standard headers that Eigen uses, before its target pragma.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cassert>
#include <cerrno>
#include <cfloat>
#include <climits>
#include <cmath>
#include <complex>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <limits>
#include <memory>
#include <new>
#include <string>
#include <type_traits>
#include <vector>

#include "hwy/detect_targets.h"
#include "kernels/solver/matrix_kernels.h"

#define EIGEN_NO_IO
// These kernels are slow to compile, and the solver spends little time in triangular solves.
#define EIGEN_USE_AVX512_TRSM_KERNELS 0
// Cache sizes determine the order of summation, so they are constants and not this CPU's.
#define EIGEN_NO_CPUID
#define EIGEN_DEFAULT_L1_CACHE_SIZE (32 << 10)
#define EIGEN_DEFAULT_L2_CACHE_SIZE (1 << 20)
#define EIGEN_DEFAULT_L3_CACHE_SIZE (8 << 20)

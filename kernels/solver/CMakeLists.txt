find_package(Eigen3 5...<6 CONFIG REQUIRED GLOBAL)

# These files are compiled for specific instruction sets, so they cannot share a translation unit.
set(per_level leaf_kernels.cc eigen/avx2.cc eigen/avx512.cc eigen/baseline.cc)
narrowcast_library(solver ${per_level} cholesky.cc hessian.cc solver.cc sweep.cc)
target_link_libraries(narrowcast_solver
  PUBLIC narrowcast_backend
  PRIVATE narrowcast_cpu narrowcast_codec narrowcast_highway Eigen3::Eigen)
set_source_files_properties(${per_level} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set_source_files_properties(leaf_kernels.cc PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")

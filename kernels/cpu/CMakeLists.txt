find_package(hwy CONFIG REQUIRED GLOBAL)

# The disabled targets add no instruction that these kernels use, or have scalable vectors.
add_library(narrowcast_highway INTERFACE)
target_link_libraries(narrowcast_highway INTERFACE hwy::hwy)
target_include_directories(narrowcast_highway INTERFACE ${PROJECT_SOURCE_DIR})
target_compile_definitions(narrowcast_highway INTERFACE
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_AVX3_DL|HWY_AVX3_SPR|HWY_AVX10_2|HWY_ALL_SVE|HWY_NEON|HWY_NEON_BF16)")

# The operations split work into tiles and are compiled once. simd/ is compiled per CPU level.
set(simd simd/cast.cc simd/dequantize.cc simd/linear.cc simd/mlp.cc simd/quantize.cc)
add_library(narrowcast_cpu
  ${simd} cast.cc cpu_backend.cc dequantize.cc kernel_tables.cc linear.cc mlp.cc
  panel_bank.cc quantize.cc thread_pool.cc tiling.cc)
target_link_libraries(narrowcast_cpu
  PUBLIC narrowcast_backend
  PRIVATE narrowcast_codec narrowcast_highway absl::function_ref Threads::Threads)

# To auto-vectorise loops over kernels/codec, the compiler must be allowed to evaluate both operands
# of a conditional expression. This does not change any result.
set_source_files_properties(${simd} PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
# GCC otherwise reorders the multiply-adds of a register tile and spills its accumulators.
set_property(SOURCE simd/linear.cc APPEND PROPERTY COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-fno-tree-ter>)
target_include_directories(narrowcast_cpu PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)

set(NARROWCAST_CUDA_ARCHITECTURES "80;89;90;100;120" CACHE STRING "GPU architectures to compile for")

add_library(narrowcast_cuda
  cuda_backend.cc device_bank.cc element_error_log.cc gpu.cc mlp.cc multiply.cc pinned_ranges.cc
  queue.cc staging_stream.cc weight_slice.cc workspace.cc
  $<TARGET_OBJECTS:narrowcast_cuda_kernels>)
target_link_libraries(narrowcast_cuda
  PUBLIC narrowcast_backend
  PRIVATE narrowcast_codec CUDA::cudart_static)

set(portable_kernels
  cast.cu cast_aligned.cu dequantize.cu encode.cu linear_narrow.cu linear_simt.cu linear_wide.cu
  mlp_elements.cu quantize_aligned.cu quantize_search.cu quantize_tiles.cu repack.cu scales.cu
  split_activations.cu)
add_library(narrowcast_cuda_kernels OBJECT ${portable_kernels} linear_wgmma.cu)
target_include_directories(narrowcast_cuda_kernels PRIVATE intrinsics)
target_link_libraries(narrowcast_cuda_kernels PRIVATE narrowcast_codec)
# clang-tidy cannot parse nvcc's flags, so it checks these sources in the emulation target instead.
set_target_properties(narrowcast_cuda_kernels PROPERTIES
  CUDA_STANDARD 20 CUDA_ARCHITECTURES OFF EXPORT_COMPILE_COMMANDS OFF UNITY_BUILD OFF)
target_compile_options(narrowcast_cuda_kernels PRIVATE
  --expt-relaxed-constexpr
  --fmad=false  # FMA contraction would change the output bytes.
  --diag-suppress=554)  # BasicPlanes' const conversion is unused when it is already const.

# Each architecture is compiled from its own PTX, so that it can use its newest instructions. The
# last one's PTX is kept for later GPUs.
list(TRANSFORM NARROWCAST_CUDA_ARCHITECTURES REPLACE ".+" "-gencode=arch=compute_\\0,code=sm_\\0"
  OUTPUT_VARIABLE targets)
list(GET NARROWCAST_CUDA_ARCHITECTURES -1 newest)
set_property(SOURCE ${portable_kernels} PROPERTY COMPILE_OPTIONS
  ${targets} -gencode=arch=compute_${newest},code=compute_${newest})
set_property(SOURCE linear_wgmma.cu PROPERTY COMPILE_OPTIONS -gencode=arch=compute_90a,code=sm_90a)

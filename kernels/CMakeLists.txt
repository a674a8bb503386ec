add_subdirectory(codec)

add_library(narrowcast_backend linear_rows.cc mlp_groups.cc)
target_include_directories(narrowcast_backend PUBLIC include)
target_link_libraries(narrowcast_backend PUBLIC narrowcast::core narrowcast::platform absl::function_ref)

add_subdirectory(cpu)
if(PROJECT_IS_TOP_LEVEL)
  add_subdirectory(solver)
endif()

# All backends of this build, device selection and the self-test.
add_library(narrowcast_kernels codec_costs.cc codec_router.cc device.cc self_test.cc)
add_library(narrowcast::kernels ALIAS narrowcast_kernels)
target_link_libraries(narrowcast_kernels PUBLIC narrowcast_cpu PRIVATE narrowcast_codec absl::crc32c)

if(NARROWCAST_CUDA)
  add_subdirectory(cuda)
  target_link_libraries(narrowcast_kernels PUBLIC narrowcast_cuda)
else()
  target_sources(narrowcast_kernels PRIVATE without_cuda.cc)
  # It is a separate object, so that the emulation can override it at link time.
  set_source_files_properties(without_cuda.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endif()

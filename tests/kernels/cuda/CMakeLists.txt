find_package(Python3 REQUIRED COMPONENTS Interpreter)

add_subdirectory(emulation)

set(suite backend_suite narrowcast::kernels narrowcast::reference)
set(sources
  cuda_under_test.cc codec_test.cc graph_test.cc host_path_test.cc kernel_test.cc linear_test.cc)

narrowcast_test(cuda_emulated_test
  SOURCES ${sources} failure_test.cc resource_test.cc
  LIBRARIES narrowcast_emulated_cuda ${suite})
add_test(NAME cuda_emulated_reversed_test COMMAND cuda_emulated_test --gtest_brief=1)
set_tests_properties(cuda_emulated_reversed_test PROPERTIES
  ENVIRONMENT EMULATED_GPU_REVERSED=1 TIMEOUT 600)

# The tests above skip wgmma, because their GPU has the limits of sm_86.
foreach(test cuda_emulated_wgmma_test cuda_emulated_wgmma_reversed_test)
  add_test(NAME ${test} COMMAND cuda_emulated_test --gtest_brief=1 --gtest_filter=*wgmma*)
  set_tests_properties(${test} PROPERTIES
    ENVIRONMENT EMULATED_GPU_HOPPER=1 FAIL_REGULAR_EXPRESSION SKIPPED TIMEOUT 600)
endforeach()
set_property(TEST cuda_emulated_wgmma_reversed_test APPEND PROPERTY
  ENVIRONMENT EMULATED_GPU_REVERSED=1)

if(NARROWCAST_CUDA)
  narrowcast_test(cuda_test SOURCES ${sources} LIBRARIES ${suite} CUDA::cudart_static)
  set_tests_properties(cuda_test PROPERTIES SKIP_REGULAR_EXPRESSION "Needs a GPU")

  find_program(CUOBJDUMP cuobjdump HINTS ${CUDAToolkit_BIN_DIR} ${CUDAToolkit_TARGET_DIR}/../../bin REQUIRED)
  add_test(NAME cuda_machine_code_test
    COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/machine_code_test.py ${CUOBJDUMP}
      $<TARGET_FILE:narrowcast_cuda> ${NARROWCAST_CUDA_ARCHITECTURES})
endif()

# Tests the benchmark's device timing code, which otherwise runs only on a GPU.
set(gpu_bench ${PROJECT_SOURCE_DIR}/bench/gpu)
add_executable(gpu_bench_emulated ${gpu_bench}/device_timer.cc ${gpu_bench}/main.cc)
target_include_directories(gpu_bench_emulated PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_options(gpu_bench_emulated PRIVATE -O0)
target_link_libraries(gpu_bench_emulated PRIVATE
  narrowcast_emulated_cuda narrowcast::bench narrowcast::kernels)
add_test(NAME gpu_bench_emulated_test COMMAND gpu_bench_emulated cuda device
  "quantize bf16 nvfp4 4x32" "dequantize f32 hif8 4x32" "cast f32 e4m3 4x32"
  "linear bf16 mxfp8 4x64 m=2" "mlp bf16 nvfp4 32x16 experts=3 top_k=2 m=2")
add_test(NAME gpu_check_runner_test
  COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/check_runner_test.py)

# The narrowcast executable, linked against the emulation.
add_executable(narrowcast_emulated $<TARGET_OBJECTS:narrowcast> fault_injection.cc)
target_link_libraries(narrowcast_emulated PRIVATE
  narrowcast_emulated_cuda $<TARGET_PROPERTY:narrowcast,LINK_LIBRARIES>)
set_target_properties(narrowcast_emulated gpu_bench_emulated PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
add_test(NAME cuda_serve_test COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/serve_test.py
  $<TARGET_FILE:narrowcast> $<TARGET_FILE:narrowcast_emulated>)
set_tests_properties(cuda_serve_test PROPERTIES TIMEOUT 600)

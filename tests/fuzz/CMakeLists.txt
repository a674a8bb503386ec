# narrowcast_fuzzer(NAME RUNS n SOURCES ... LIBRARIES ...) takes sources that define
# LLVMFuzzerTestOneInput and abort on a finding. It builds the test NAME_property_test, which
# runs n seeded random inputs, or in a sanitized build the libFuzzer program of `./run fuzz NAME`.
function(narrowcast_fuzzer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "RUNS" "SOURCES;LIBRARIES")
  if(NARROWCAST_SANITIZE)
    set(target ${name}_fuzzer)
    add_executable(${target} ${arg_SOURCES})
    target_link_options(${target} PRIVATE -fsanitize=fuzzer)
  else()
    set(target ${name}_property_test)
    add_executable(${target} ${arg_SOURCES} ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/seeded_main.cc)
    target_compile_options(${target} PRIVATE -O1)
    add_test(NAME ${target} COMMAND ${target} ${arg_RUNS})
    set_tests_properties(${target} PROPERTIES TIMEOUT 600)
  endif()
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(${target} PRIVATE ${arg_LIBRARIES})
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
endfunction()

narrowcast_fuzzer(request RUNS 40000
  SOURCES request_fuzzer.cc request_generator.cc
  LIBRARIES narrowcast::server narrowcast_server_state narrowcast::proto narrowcast::solver
    narrowcast_cpu)
narrowcast_fuzzer(safetensors RUNS 20000
  SOURCES safetensors_fuzzer.cc
  LIBRARIES narrowcast::checkpoint)

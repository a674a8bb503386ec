find_package(GTest CONFIG REQUIRED)

# narrowcast_test(NAME SOURCES ... LIBRARIES ... [SLOW]) adds a GoogleTest program as one CTest test.
# A SLOW test runs under `./run test-slow` only.
function(narrowcast_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "SLOW" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gmock_main)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
  if(arg_SLOW)
    set_tests_properties(${name} PROPERTIES LABELS slow TIMEOUT 7200)
  else()
    # Compiling a quick test takes longer than running it.
    target_compile_options(${name} PRIVATE -O1)
    set_tests_properties(${name} PROPERTIES TIMEOUT 600)
  endif()
endfunction()

# narrowcast_pytest(NAME DIRECTORY [PREFIX] [SLOW]) runs pytest on DIRECTORY, with the program on PATH.
# PREFIX selects another environment's Python. SLOW selects the tests marked slow; the default skips them.
function(narrowcast_pytest name directory)
  cmake_parse_arguments(PARSE_ARGV 2 arg "SLOW" "" "")
  set(python python)
  if(arg_UNPARSED_ARGUMENTS)
    set(python ${arg_UNPARSED_ARGUMENTS}/bin/python)
  endif()
  set(pytest ${python} -m pytest -q ${PROJECT_SOURCE_DIR}/tests/${directory})
  if(arg_SLOW)
    add_test(NAME ${name} COMMAND ${pytest} -m slow)
    set_tests_properties(${name} PROPERTIES LABELS slow TIMEOUT 7200)
  else()
    add_test(NAME ${name} COMMAND ${pytest} -m "not slow")
    set_tests_properties(${name} PROPERTIES TIMEOUT 600)
  endif()
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT_MODIFICATION PATH=path_list_prepend:$<TARGET_FILE_DIR:narrowcast>)
endfunction()

# Gives each named test the path of the narrowcast program, as NARROWCAST_PROGRAM.
function(narrowcast_use_program)
  foreach(test IN LISTS ARGN)
    target_compile_definitions(${test} PRIVATE NARROWCAST_PROGRAM="$<TARGET_FILE:narrowcast>")
    add_dependencies(${test} narrowcast)
  endforeach()
endfunction()

foreach(directory core platform kernels/backend kernels/cpu kernels/cuda kernels/solver server
    client/cpp reference conformance checkpoint cli fuzz stress loaders)
  add_subdirectory(${directory})
endforeach()
narrowcast_pytest(operations_test operations)
narrowcast_pytest(python_sdk_test client/python)
narrowcast_pytest(examples_test examples)
narrowcast_pytest(models_test models ${PROJECT_SOURCE_DIR}/.env/peers)
narrowcast_pytest(models_slow_test models ${PROJECT_SOURCE_DIR}/.env/peers SLOW)
narrowcast_pytest(calibration_test calibration ${PROJECT_SOURCE_DIR}/.env/peers)
narrowcast_pytest(calibration_slow_test calibration ${PROJECT_SOURCE_DIR}/.env/peers SLOW)
narrowcast_pytest(peers_test peers ${PROJECT_SOURCE_DIR}/.env/peers)
narrowcast_pytest(package_test package)
narrowcast_pytest(package_slow_test package SLOW)
narrowcast_pytest(deploy_test deploy ${PROJECT_SOURCE_DIR}/.env/deploy)
narrowcast_pytest(deploy_slow_test deploy ${PROJECT_SOURCE_DIR}/.env/deploy SLOW)

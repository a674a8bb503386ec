# The numeric cases do not depend on gRPC, so they can also run directly on a backend.
narrowcast_library(conformance
  call_filter.cc case_context.cc suite.cc test_data.cc cases/calibrated_cases.cc cases/cast_cases.cc cases/dequantize_cases.cc
  cases/known_answer_cases.cc cases/linear_cases.cc cases/mlp_cases.cc cases/quantize_cases.cc
  cases/shape_cases.cc cases/weight_validation_cases.cc)
target_link_libraries(narrowcast_conformance PUBLIC narrowcast::reference)
# These files are slow to optimize, and the run time is spent in the reference and the backend.
target_compile_options(narrowcast_conformance PRIVATE -O1)

add_subdirectory(offline)
add_subdirectory(remote)

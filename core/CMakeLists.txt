narrowcast_library(core
  calibrated_plan.cc element_error.cc field_checks.cc layout.cc mlp_plan.cc names.cc plan.cc tensor.cc)
target_compile_features(narrowcast_core PUBLIC cxx_std_23)
target_link_libraries(narrowcast_core
  PUBLIC absl::cord absl::span absl::status absl::statusor absl::str_format absl::strings)

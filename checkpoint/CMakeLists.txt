narrowcast_library(checkpoint
  checkpoint.cc conventions.cc json_files.cc json_text.cc shard_selection.cc weight.cc
  weight_grouping.cc
  plan/architecture.cc plan/assembly.cc plan/candidates.cc plan/expert_merging.cc
  plan/module_names.cc plan/other_files.cc plan/precomputed.cc plan/quantization_config.cc
  plan/quantization_plan.cc plan/selection.cc plan/tensor_parallel.cc plan/variant.cc
  plan/variant_search.cc
  safetensors/file.cc safetensors/header.cc safetensors/safetensors.cc)
target_link_libraries(narrowcast_checkpoint
  PUBLIC narrowcast::core narrowcast::platform
  PRIVATE nlohmann_json::nlohmann_json)

add_subdirectory(convert)
add_subdirectory(compare)

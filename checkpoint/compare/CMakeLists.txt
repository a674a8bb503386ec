narrowcast_library(compare comparison.cc error_stats.cc sensitivity.cc)
target_link_libraries(narrowcast_compare PUBLIC narrowcast::convert PRIVATE nlohmann_json::nlohmann_json)
# These loops read every weight once per format, and depend on auto-vectorization.
set_source_files_properties(error_stats.cc PROPERTIES COMPILE_OPTIONS "-O3;-fopenmp-simd")

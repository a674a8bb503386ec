narrowcast_library(convert
  checkpoint_writer.cc destination.cc stage_builder.cc staging_directory.cc tile_writer.cc
  weight_reader.cc)
target_link_libraries(narrowcast_convert PUBLIC narrowcast::checkpoint narrowcast::client)
set_source_files_properties(staging_directory.cc PROPERTIES
  COMPILE_DEFINITIONS NARROWCAST_VERSION="${PROJECT_VERSION}")

narrowcast_library(reference calibrated.cc cast.cc codebook.cc linear.cc mlp.cc quantize.cc sums.cc)
target_link_libraries(narrowcast_reference PUBLIC narrowcast::core)

add_library(narrowcast_client
  client.cc operations/bank_state.cc operations/banks.cc operations/codecs.cc operations/hessians.cc
  operations/linear.cc operations/mlp.cc operations/tiling.cc operations/wide_linear.cc
  transport/channel.cc transport/chunk_pipeline.cc transport/connection.cc
  transport/liveness_probe.cc transport/payload_copy.cc transport/region_pool.cc
  transport/retry_policy.cc transport/rpc.cc transport/socket_pool.cc transport/socket_tracker.cc
  transport/stream_pool.cc transport/transfer.cc transport/transfer_dispatcher.cc transport/upload.cc)
add_library(narrowcast::client ALIAS narrowcast_client)
target_include_directories(narrowcast_client PUBLIC include PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(narrowcast_client
  PUBLIC narrowcast::core absl::time
  PRIVATE narrowcast::platform narrowcast::proto absl::random_random absl::synchronization)

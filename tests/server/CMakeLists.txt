add_library(test_server test_server.cc)
target_include_directories(test_server PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(test_server PUBLIC narrowcast::client narrowcast::server)

narrowcast_test(server_state_test
  SOURCES bank_store_test.cc memory_budget_test.cc work_queue_test.cc
  LIBRARIES narrowcast_server_state spdlog::spdlog)
narrowcast_test(server_test
  SOURCES call_socket_test.cc fairness_test.cc hessian_test.cc mlp_test.cc named_banks_test.cc
    raw_call_test.cc region_test.cc row_slices_test.cc socket_owner_test.cc upload_share_test.cc
  LIBRARIES test_server narrowcast::checkpoint narrowcast::kernels narrowcast::proto
    narrowcast::solver)

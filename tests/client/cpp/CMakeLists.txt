narrowcast_test(client_test
  SOURCES calibration_test.cc chunking_test.cc mlp_test.cc pinned_bank_test.cc recovery_test.cc
          resources_test.cc sdk_vectors_test.cc shared_memory_test.cc small_calls_test.cc
          suspended_server_test.cc wide_rows_test.cc
  LIBRARIES test_server narrowcast::kernels narrowcast::platform narrowcast::proto
            nlohmann_json::nlohmann_json)
target_compile_definitions(client_test
  PRIVATE NARROWCAST_SDK_VECTORS="${PROJECT_SOURCE_DIR}/tests/client/sdk_vectors.json")
narrowcast_test(large_tensor_test SLOW SOURCES large_tensor_test.cc LIBRARIES narrowcast::client)
narrowcast_use_program(client_test large_tensor_test)

add_library(narrowcast_bench_remote remote_workload.cc)
add_library(narrowcast::bench_remote ALIAS narrowcast_bench_remote)
target_include_directories(narrowcast_bench_remote PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(narrowcast_bench_remote PUBLIC narrowcast::bench narrowcast::client)

set(generated stock.pb.cc stock.pb.h stock.grpc.pb.cc stock.grpc.pb.h)
add_custom_command(
  OUTPUT ${generated}
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=. --grpc_out=.
          --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> stock.proto
  DEPENDS stock.proto)
add_executable(transport_worker worker.cc ${generated})
target_include_directories(transport_worker SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(transport_worker PRIVATE
  narrowcast::bench_remote narrowcast::platform gRPC::grpc++ protobuf::libprotobuf
  nlohmann_json::nlohmann_json)
set_source_files_properties(${generated} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

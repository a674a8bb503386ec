# These sources avoid gRPC and absl::Mutex, whose prebuilt libraries a sanitizer cannot instrument.
add_library(narrowcast_server_state
  banks/bank_store.cc memory/memory_budget.cc rpc/watchdog.cc
  scheduling/batcher.cc scheduling/work_queue.cc)
target_include_directories(narrowcast_server_state PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(narrowcast_server_state
  PUBLIC narrowcast_backend absl::any_invocable
  PRIVATE spdlog::spdlog)

find_package(prometheus-cpp CONFIG REQUIRED)

foreach(stem grpc/health/v1/health grpc/reflection/reflection)
  set(schema ${PROJECT_SOURCE_DIR}/proto/${stem}.proto)
  add_custom_command(
    OUTPUT ${stem}.pb.cc ${stem}.pb.h
    COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR}/proto --cpp_out=. ${schema}
    DEPENDS ${schema})
  list(APPEND generated ${stem}.pb.cc)
endforeach()

add_library(narrowcast_server ${generated}
  options.cc server.cc
  banks/bank_spec.cc banks/named_bank_loader.cc banks/upload_registry.cc banks/weight_catalog.cc
  handlers/bank_handlers.cc handlers/bank_reference.cc handlers/codec_handlers.cc
  handlers/hessian_handlers.cc handlers/info_handler.cc handlers/linear_handler.cc
  handlers/mlp_handler.cc handlers/payload_resolver.cc handlers/reflection_handler.cc
  handlers/socket_ticket_handler.cc
  memory/heap_trimmer.cc memory/region_registry.cc metrics/metrics.cc metrics/metrics_collector.cc
  rpc/address.cc rpc/authenticator.cc rpc/call_runner.cc rpc/connection.cc rpc/packet_listener.cc
  rpc/peer_authorizer.cc rpc/request_size_check.cc rpc/service.cc rpc/socket_connection.cc
  rpc/socket_service.cc rpc/socket_tickets.cc scheduling/row_slices.cc)
add_library(narrowcast::server ALIAS narrowcast_server)
set_source_files_properties(${generated} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(narrowcast_server PUBLIC include)
target_include_directories(narrowcast_server SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_compile_definitions(narrowcast_server PRIVATE NARROWCAST_VERSION="${PROJECT_VERSION}")
target_link_libraries(narrowcast_server
  PUBLIC narrowcast_backend absl::time spdlog::spdlog
  PRIVATE narrowcast_server_state narrowcast::proto narrowcast::solver absl::hash
    absl::no_destructor prometheus-cpp::pull)

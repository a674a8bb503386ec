add_executable(solver_worker worker.cc)
target_link_libraries(solver_worker PRIVATE narrowcast::solver narrowcast_cpu)

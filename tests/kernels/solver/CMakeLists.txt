narrowcast_test(solver_test SOURCES solver_test.cc
  LIBRARIES narrowcast::solver narrowcast_cpu narrowcast::conformance)

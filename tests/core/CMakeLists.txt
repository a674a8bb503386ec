narrowcast_test(core_test SOURCES core_test.cc LIBRARIES narrowcast::core)

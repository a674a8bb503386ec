narrowcast_test(platform_test
  SOURCES cgroup_limits_test.cc stream_copy_test.cc
  LIBRARIES narrowcast::platform)

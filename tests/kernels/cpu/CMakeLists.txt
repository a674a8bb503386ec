narrowcast_test(cpu_test SOURCES kernels_test.cc mlp_test.cc thread_pool_test.cc
  LIBRARIES narrowcast_cpu narrowcast::conformance)
narrowcast_test(exhaustive_cast_test SLOW SOURCES exhaustive_cast_test.cc
  LIBRARIES narrowcast_cpu narrowcast_codec narrowcast::reference)

add_test(NAME bench_runs COMMAND narrowcast bench --rounds 1
  "quantize f32 nvfp4 64x64" "dequantize f16 hif8 3x5 offset=1" "cast f64 e5m2 9x9"
  "mlp bf16 nvfp4 32x48 experts=5 top_k=2 m=2" "linear bf16 block_fp8 40x70 m=3 block=1x32")
set_tests_properties(bench_runs PROPERTIES PASS_REGULAR_EXPRESSION "m=3 [^\n]*% of .*Ceilings: read")

// The rule "calibrated" through the SDK: chunking, and the life cycle of a Hessian.
#include "narrowcast/cpu_backend.h"
#include "tests/server/test_data.h"
#include "tests/server/test_server.h"

namespace narrowcast {
namespace {

class ClientCalibrationTest : public testing::Test {
 protected:
  static constexpr int64_t kCols = 256;

  // Adjacent columns are strongly correlated.
  static Tensor MakeHessian() {
    Tensor matrix{Dtype::kF32, {kCols, kCols}, Bytes(kCols * kCols * sizeof(float))};
    for (int64_t i = 0; i < kCols * kCols; ++i) {
      SetF32(matrix.data, i, std::pow(0.9F, static_cast<float>(std::abs(i / kCols - i % kCols))));
    }
    return matrix;
  }

  TestServer server_{MakeCpuBackend().value()};
  const Client client_ = server_.Connect();
  const Tensor weights_ = MakeRandomF32({300, kCols});
};

TEST_F(ClientCalibrationTest, ResultDoesNotDependOnChunking) {
  std::vector<float> diagonal(kCols, 1);
  for (size_t i = 0; i < diagonal.size(); i += 3) diagonal[i] = 100;
  for (const char* format : {"nvfp4", "block_fp8"}) {
    const QuantizeOptions sources[] = {
        {.hessian = client_.LoadHessian(MakeHessian(), format).value()},
        {.hessian_diagonal = {{Dtype::kF32, {kCols}, AsBytes(diagonal)}}}};
    EXPECT_FALSE(client_.Quantize(weights_, format, sources[0]).value() ==
                 client_.Quantize(weights_, format).value());
    for (const QuantizeOptions& options : sources) {
      const Quantized expected = client_.Quantize(weights_, format, options).value();
      for (const int64_t chunk_bytes : {100, 50'000}) {  // The first is smaller than a row.
        for (const bool shared_memory : {false, true}) {
          const Client client =
              server_.Connect({.piece_bytes = chunk_bytes, .shared_memory = shared_memory});
          EXPECT_TRUE(client.Quantize(weights_, format, options).value() == expected) << format;
        }
      }
    }
  }
}

TEST_F(ClientCalibrationTest, HessianIsReloadedAfterDropAndRestart) {
  const RemoteHessian hessian = client_.LoadHessian(MakeHessian(), "nvfp4").value();
  EXPECT_EQ(hessian.fallback(), "");
  const Quantized expected = client_.Quantize(weights_, "nvfp4", {.hessian = hessian}).value();
  EXPECT_EQ(client_.DropHessian(hessian), absl::OkStatus());
  EXPECT_THAT(client_.DropHessian(hessian), FailsWith(kNotFound, hessian.id()));
  EXPECT_TRUE(client_.Quantize(weights_, "nvfp4", {.hessian = hessian}).value() == expected);
  server_.Stop();
  server_.Start();
  EXPECT_TRUE(client_.Quantize(weights_, "nvfp4", {.hessian = hessian}).value() == expected);
}

TEST_F(ClientCalibrationTest, ReportsFallbackAndRejectsWrongShape) {
  const Tensor zeros{Dtype::kF32, {32, 32}, Bytes(4096)};
  const RemoteHessian hessian = client_.LoadHessian(zeros, "nvfp4").value();
  EXPECT_EQ(hessian.fallback(), "unweighted");
  EXPECT_THAT(client_.Quantize(weights_, "nvfp4", {.hessian = hessian}),
              FailsWith(kInvalidArgument, "32 columns"));
  EXPECT_THAT(client_.LoadHessian(weights_, "nvfp4"), FailsWith(kInvalidArgument, "[cols, cols]"));
}

}  // namespace
}  // namespace narrowcast

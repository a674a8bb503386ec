// Tests resident Hessians and the rule "calibrated", without the SDK.
#include <cmath>

#include "narrowcast/cpu_backend.h"
#include "narrowcast/solver.h"
#include "narrowcast/wire/bank_id.h"
#include "tests/server/stub_client.h"
#include "tests/server/test_data.h"

namespace narrowcast {
namespace {

class HessianTest : public testing::Test {
 protected:
  static constexpr int64_t kCols = 64;

  // Returns a positive definite matrix with correlated columns.
  static Tensor MakeHessian() {
    Tensor hessian{Dtype::kF32, {kCols, kCols}, Bytes(kCols * kCols * sizeof(float))};
    for (int64_t i = 0; i < kCols; ++i) {
      for (int64_t j = 0; j < kCols; ++j) {
        SetF32(hessian.data, i * kCols + j, std::pow(0.9F, static_cast<float>(std::abs(i - j))));
      }
    }
    return hessian;
  }

  // Uploads `data` in two parts.
  absl::StatusOr<v1::LoadHessianResponse> Load(const Bytes& data, int64_t cols = kCols,
                                               const std::string& id = "") const {
    std::vector<v1::LoadHessianRequest> parts(2);
    parts[0].set_cols(cols);
    parts[0].set_format("nvfp4");
    parts[0].set_id(id);
    parts[0].set_data(MakeCord(ByteView(data).first(101)));
    parts[1].set_data(MakeCord(ByteView(data).subspan(101)));
    return client_.Upload(&Stub::LoadHessian, parts);
  }

  v1::QuantizeRequest MakeRequest() const {
    v1::QuantizeRequest request;
    *request.mutable_input() = MakeTensorMessage(weights_);
    request.set_format("nvfp4");
    request.set_rule("calibrated");
    return request;
  }

  static HessianPlan Plan(const Tensor& hessian) {
    return PlanHessian(TensorSpec::Create(Dtype::kF32, hessian.shape, "").value(), "nvfp4").value();
  }

  absl::Cord ComputeExpectedCodes(const Tensor& hessian) const {
    const std::unique_ptr<Solver> solver = MakeSolver(*backend_).value();
    HessianBuffer buffer = HessianBuffer::Allocate(Plan(hessian)).value();
    std::ranges::copy(hessian.data, buffer.data());
    const CalibratedPlan plan =
        PlanCalibratedQuantize(TensorSpec::Create(Dtype::kF32, weights_.shape, "").value(), "nvfp4",
                               buffer.plan())
            .value();
    const Layout& layout = plan.base.layout;
    Bytes codes(layout.code_bytes()), scales(layout.scale_bytes()), global_scale(4);
    EXPECT_EQ(
        solver->Quantize(plan, *solver->Factor(std::move(buffer)).value(), weights_.data.data(),
                         {codes.data(), scales.data(), global_scale.data()}),
        absl::OkStatus());
    return MakeCord(codes);
  }

  const std::shared_ptr<Backend> backend_ = MakeCpuBackend().value();
  const TestServer server_{backend_, {.bank_memory_bytes = 256 << 20}};
  const StubClient client_{server_};
  const Tensor weights_ = MakeRandomF32({24, kCols});
};

TEST_F(HessianTest, StaysResidentUnderContentIdUntilDropped) {
  const Tensor matrix = MakeHessian();
  const std::string id = wire::ComputeHessianId(Plan(matrix), matrix.data.data());
  const v1::Hessian hessian = Load(matrix.data, kCols, id).value().hessian();
  EXPECT_EQ(hessian.id(), id);
  EXPECT_EQ(hessian.group_cols(), 16);
  EXPECT_EQ(hessian.fallback(), "");
  EXPECT_GE(server_.usage().bank_bytes, std::ssize(matrix.data));
  EXPECT_EQ(client_.Call(&Stub::ListBanks)->banks_size(), 0);
  v1::QuantizeRequest request = MakeRequest();
  request.set_hessian(id);
  EXPECT_EQ(client_.Call(&Stub::Quantize, request).value().output().data(),
            ComputeExpectedCodes(matrix));
  v1::PlanarLinearRequest linear;
  linear.set_bank(id);
  EXPECT_THAT(client_.Call(&Stub::PlanarLinear, linear), FailsWith(kInvalidArgument, "a Hessian"));

  v1::GetHessianRequest get_request;
  get_request.set_id(id);
  EXPECT_EQ(client_.Call(&Stub::GetHessian, get_request).value().hessian().cols(), kCols);
  v1::DropHessianRequest drop_request;
  drop_request.set_id(id);
  EXPECT_TRUE(client_.Call(&Stub::DropHessian, drop_request).ok());
  EXPECT_EQ(server_.usage().bank_bytes, 0);
  EXPECT_THAT(client_.Call(&Stub::Quantize, request), FailsWith(kNotFound, "LoadHessian"));
}

TEST_F(HessianTest, QuantizesWithInlineDiagonal) {
  Tensor diagonal{Dtype::kF32, {kCols}, Bytes(kCols * sizeof(float))};
  v1::QuantizeRequest request = MakeRequest();
  *request.mutable_hessian_diagonal() = MakeTensorMessage(diagonal);
  EXPECT_EQ(client_.Call(&Stub::Quantize, request).value().hessian_fallback(), "unweighted");
  for (int64_t i = 0; i < kCols; ++i) SetF32(diagonal.data, i, static_cast<float>(1 + i % 5 * 50));
  *request.mutable_hessian_diagonal() = MakeTensorMessage(diagonal);
  EXPECT_EQ(client_.Call(&Stub::Quantize, request).value().output().data(),
            ComputeExpectedCodes(diagonal));
  *request.mutable_hessian_diagonal() = MakeTensorMessage(MakeHessian());
  EXPECT_THAT(client_.Call(&Stub::Quantize, request),
              FailsWith(kInvalidArgument, "hessian_diagonal needs the shape [cols]"));
}

TEST_F(HessianTest, RejectsInvalidUploadsAndKeepsNoMemory) {
  Bytes data = MakeHessian().data;
  EXPECT_THAT(Load(data, kCols, "abc"), FailsWith(kInvalidArgument, "id must be the SHA-256"));
  EXPECT_THAT(Load(data, 32), FailsWith(kInvalidArgument, "data needs 4096 bytes"));
  EXPECT_THAT(Load(data, 128), FailsWith(kInvalidArgument, "got 16384"));
  EXPECT_THAT(Load(data, -1), FailsWith(kInvalidArgument, "hessian"));
  EXPECT_THAT(Load(data, 28672), FailsWith(kResourceExhausted, "--bank-memory"));
  SetF32(data, 1, 0.1F);
  EXPECT_THAT(Load(data), FailsWith(kInvalidArgument, "symmetric"));
  SetF32(data, 1, NAN);
  EXPECT_TRUE(absl::IsInvalidArgument(Load(data).status()));
  EXPECT_TRUE(absl::IsInvalidArgument(client_.Call(&Stub::Quantize, MakeRequest()).status()));
  EXPECT_TRUE(server_.WaitUntilIdle());
  EXPECT_EQ(server_.usage().bank_bytes, 0);
}

TEST_F(HessianTest, ReportsFallbackOfSingularMatrix) {
  EXPECT_EQ(Load(Bytes(kCols * kCols * sizeof(float))).value().hessian().fallback(), "unweighted");
}

}  // namespace
}  // namespace narrowcast

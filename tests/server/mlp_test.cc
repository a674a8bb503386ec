// Tests the handler of Mlp against direct calls of the backend.
#include <future>

#include "google/protobuf/text_format.h"
#include "narrowcast/wire/bank_id.h"
#include "server/scheduling/row_slices.h"
#include "tests/server/spy_backend.h"
#include "tests/server/stub_client.h"
#include "tests/server/test_data.h"

namespace narrowcast {
namespace {

// A layer of 3 experts with biases, in which each row selects 2.
class MlpHandlerTest : public testing::Test {
 protected:
  static constexpr int64_t kCols = 256;
  static constexpr int64_t kHiddenCols = 64;

  struct Projection {
    std::string id;
    std::unique_ptr<Bank> bank;
    Tensor bias;
  };

  Projection LoadProjection(const Shape& shape, const char* format, uint32_t seed) const {
    const Quantized weights =
        server_.Connect().Quantize(MakeRandomF32(shape, seed), format).value();
    const Planes planes{weights.data.data(), weights.scales.data(), weights.global_scale.data()};
    return {client_.Upload(&Stub::LoadBank, {MakeUploadRequest(weights)})->bank().id(),
            direct_backend_->Load(Layout::Create(format, shape).value(), planes).value(),
            MakeRandomF32({shape[0], shape[1]}, seed)};
  }

  absl::StatusOr<v1::LoadBankResponse> LoadBias(const Tensor& bias) const {
    return client_.Upload(
        &Stub::LoadBank,
        {MakeUploadRequest({.format = "f32", .shape = bias.shape, .data = bias.data})});
  }

  static std::vector<int32_t> MakeExperts(int64_t row_count) {
    std::vector<int32_t> experts(2 * row_count);
    for (size_t i = 0; i < experts.size(); ++i)
      experts[i] = static_cast<int32_t>(i * 7 % 5 % 4) - 1;
    return experts;
  }

  v1::MlpRequest MakeRequest(int64_t row_count, float limit = 7) const {
    v1::MlpRequest request;
    *request.mutable_activations() = MakeTensorMessage(MakeRandomF32({row_count, kCols}));
    request.mutable_gate_up()->set_id(gate_up_.id);
    request.mutable_down()->set_id(down_.id);
    *request.mutable_gate_up_bias()->mutable_tensor() = MakeTensorMessage(gate_up_.bias);
    *request.mutable_down_bias()->mutable_tensor() = MakeTensorMessage(down_.bias);
    wire::WriteSpec(Dtype::kI32, {row_count, 2}, request.mutable_experts());
    const std::vector<int32_t> experts = MakeExperts(row_count);
    request.mutable_experts()->set_data(MakeCord(AsBytes(experts)));
    *request.mutable_routing_weights() = MakeTensorMessage(MakeRandomF32({row_count, 2}, 9));
    request.set_interleaved(true);
    request.set_alpha(1.702F);
    request.set_up_offset(1);
    request.set_limit(limit);
    return request;
  }

  absl::Cord ComputeExpected(int64_t row_count, float limit = 7, int64_t slice_count = 1) const {
    const auto make_spec = [](const Shape& shape, Dtype dtype = Dtype::kF32) {
      return TensorSpec::Create(dtype, shape, "").value();
    };
    const std::vector<int32_t> experts = MakeExperts(row_count);
    const MlpPlan plan =
        PlanMlp(make_spec({row_count, kCols}),
                {.gate_up = &gate_up_.bank->layout(), .down = &down_.bank->layout()},
                {.alpha = 1.702F,
                 .up_offset = 1,
                 .limit = limit,
                 .interleaved = true,
                 .gate_up_bias = make_spec(gate_up_.bias.shape),
                 .down_bias = make_spec(down_.bias.shape),
                 .experts = make_spec({row_count, 2}, Dtype::kI32),
                 .expert_data = AsBytes(experts).data(),
                 .routing_weights = make_spec({row_count, 2})})
            .value();
    const Tensor activations = MakeRandomF32({row_count, kCols});
    const Tensor routing_weights = MakeRandomF32({row_count, 2}, 9);
    Bytes output(plan.output.bytes(), 0xA5);
    const MlpCall call{&plan,
                       activations.data.data(),
                       routing_weights.data.data(),
                       {.up = gate_up_.bias.data.data(), .down = down_.bias.data.data()},
                       output.data()};
    for (int64_t i = 0; i < slice_count; ++i) {
      EXPECT_EQ(server::RunMlpSlice(*direct_backend_,
                                    {.up = gate_up_.bank.get(), .down = down_.bank.get()}, call, i,
                                    slice_count),
                absl::OkStatus());
    }
    return MakeCord(output);
  }

  absl::Cord CallMlp(const v1::MlpRequest& request) const {
    return client_.Call(&Stub::Mlp, request).value().output().data();
  }

  const std::unique_ptr<Backend> direct_backend_ = MakeCpuBackend().value();
  const std::shared_ptr<SpyBackend> backend_ = std::make_shared<SpyBackend>();
  const TestServer server_{backend_};
  const StubClient client_{server_};
  const Projection gate_up_ = LoadProjection({3, 2 * kHiddenCols, kCols}, "nvfp4", 2);
  const Projection down_ = LoadProjection({3, kCols, kHiddenCols}, "mxfp8", 3);
};

TEST_F(MlpHandlerTest, InlineBatchedAndWorkerCallsMatchBackend) {
  for (const int64_t row_count : {0, 1, 5, 40}) {
    EXPECT_EQ(CallMlp(MakeRequest(row_count)), ComputeExpected(row_count)) << row_count;
  }
  EXPECT_TRUE(server_.WaitUntilIdle());
}

TEST_F(MlpHandlerTest, UnevenSlicesMatchWholeCall) {
  for (const int64_t slice_count : {2, 3, 7}) {
    EXPECT_EQ(ComputeExpected(7, 7, slice_count), ComputeExpected(7));
  }
}

TEST_F(MlpHandlerTest, ResidentBiasMatchesInlineBias) {
  const v1::Bank bias = LoadBias(down_.bias).value().bank();
  EXPECT_EQ(bias.id(), wire::ComputeBankId(TensorSpec::Create(Dtype::kF32, {3, kCols}, "").value(),
                                           down_.bias.data.data()));
  v1::MlpRequest request = MakeRequest(5);
  request.mutable_down_bias()->mutable_bank()->set_id(bias.id());
  request.mutable_gate_up_bias()->mutable_bank()->set_id(LoadBias(gate_up_.bias)->bank().id());
  EXPECT_EQ(CallMlp(request), ComputeExpected(5));

  v1::ListBanksRequest list_request;
  EXPECT_EQ(client_.Call(&Stub::ListBanks, list_request)->banks_size(), 2);
  list_request.set_include_biases(true);
  EXPECT_EQ(client_.Call(&Stub::ListBanks, list_request)->banks_size(), 4);
  request.mutable_down()->set_id(bias.id());
  EXPECT_THAT(client_.Call(&Stub::Mlp, request),
              FailsWith(kInvalidArgument, "down must refer to quantized weights"));
  EXPECT_THAT(LoadBias(MakeRandomF32({2, 2, 2})), FailsWith(kInvalidArgument, "denotes a bias"));
}

TEST_F(MlpHandlerTest, BatchesOnlyCallsWithEqualActivations) {
  backend_->call_count = 0;
  backend_->SetBlocked(true);
  const std::vector<float> limits = {7, 3, 7, 3, 7};
  std::vector<std::future<absl::Cord>> calls;
  for (const float limit : limits) {
    calls.push_back(
        std::async(std::launch::async, [this, limit] { return CallMlp(MakeRequest(5, limit)); }));
    EXPECT_TRUE(WaitUntil([&] {
      return backend_->call_count >= std::min<int64_t>(std::ssize(calls), 2) &&
             backend_->call_count + server_.usage().queued_calls == std::ssize(calls);
    }));
  }
  backend_->SetBlocked(false);
  for (size_t i = 0; i < calls.size(); ++i)
    EXPECT_EQ(calls[i].get(), ComputeExpected(5, limits[i]));
  EXPECT_EQ(backend_->max_batch_size, 2);
}

TEST_F(MlpHandlerTest, RejectsInvalidFieldsWithoutCallingBackend) {
  backend_->call_count = 0;
  const auto call_with = [&](const std::string& text) {
    v1::MlpRequest request = MakeRequest(1), changes;
    EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &changes)) << text;
    request.MergeFrom(changes);
    return client_.Call(&Stub::Mlp, request).status();
  };
  const std::pair<std::string, const char*> cases[] = {
      {"activation: 'swish'", "activation must be one of"},
      {"down {id: '" + gate_up_.id + "'}", "gate_up needs the shape"},
      {"gate {}", "gate needs an id or a name"},
      {"down {expected_bank_id: 'a'}", "down.expected_bank_id applies only to name"},
      {"up_bias {}", "up_bias needs a tensor or a bank"},
      {"down_bias {bank {id: '" + down_.id + "'}}", "down_bias must refer to a bias"},
      {"experts {data: '\\3\\0\\0\\0\\0\\0\\0\\0'}", "experts"},
      {"routing_weights {data: 'a'}", "routing_weights needs 8 bytes"}};
  for (const auto& [text, expected_message] : cases) {
    EXPECT_THAT(call_with(text), FailsWith(kInvalidArgument, expected_message)) << text;
  }
  EXPECT_THAT(call_with("down {id: 'abc'}"), FailsWith(kNotFound, "\"abc\""));
  EXPECT_EQ(backend_->call_count, 0);
}

}  // namespace
}  // namespace narrowcast

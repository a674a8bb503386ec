// Mlp through the SDK: its transfer paths, resident biases and reloads.
#include <vector>

#include "narrowcast/cpu_backend.h"
#include "tests/server/test_data.h"
#include "tests/server/test_server.h"

namespace narrowcast {
namespace {

class ClientMlpTest : public testing::Test {
 protected:
  static constexpr int64_t kRowCount = 600;

  ClientMlpTest() {
    for (int32_t i = 0; i < 2 * kRowCount; ++i) indices_.push_back(i * 7 % 5 - 1);
  }

  RemoteBank LoadBank(const Shape& shape, const char* format, const char* affinity = "") const {
    return client_.Load(client_.Quantize(MakeRandomF32(shape), format).value(), {}, affinity)
        .value();
  }

  MlpOptions MakeOptions(int64_t row_count) const {
    return {.experts = {{Dtype::kI32, {row_count, 2}, AsBytes(indices_).first(row_count * 8)}},
            .routing_weights = {{Dtype::kF32,
                                 {row_count, 2},
                                 ByteView(routing_weights_.data).first(row_count * 8)}},
            .alpha = 1.702F,
            .up_offset = 1,
            .limit = 7};
  }

  TensorView GetRows(int64_t row_count) const {
    return {Dtype::kF32, {row_count, 64}, ByteView(rows_.data).first(row_count * 256)};
  }

  TestServer server_{MakeCpuBackend().value()};
  const Client client_ = server_.Connect();
  const Tensor rows_ = MakeRandomF32({kRowCount, 64}, 2);
  const Tensor routing_weights_ = MakeRandomF32({kRowCount, 2}, 3);
  const Tensor bias_ = MakeRandomF32({4, 64}, 4);
  std::vector<int32_t> indices_;
  RemoteMlp experts_{.gate_up = LoadBank({4, 64, 64}, "nvfp4", "a"),
                     .down = LoadBank({4, 64, 32}, "mxfp8", "b"),
                     .interleaved = true,
                     .gate_up_bias = bias_,
                     .down_bias = bias_};
};

TEST_F(ClientMlpTest, DenseBlockMatchesTwoLinearCalls) {
  const RemoteMlp block{.up = LoadBank({32, 64}, "mxfp8"), .down = LoadBank({16, 32}, "nvfp4")};
  Tensor hidden = client_.Linear(GetRows(3), *block.up).value();
  for (size_t i = 0; i < hidden.data.size() / sizeof(float); ++i) {
    float value = 0;
    std::memcpy(&value, &hidden.data[i * sizeof(value)], sizeof(value));
    SetF32(hidden.data, i, value > 0 ? value * value : 0);
  }
  EXPECT_TRUE(client_.MlpAsync(GetRows(3), block, {.activation = "relu2"}).get().value() ==
              client_.Linear(hidden, *block.down).value());
}

TEST_F(ClientMlpTest, EveryPathGivesSameBytes) {
  const Tensor expected = client_.Mlp(rows_, experts_, MakeOptions(kRowCount)).value();
  EXPECT_GT(client_.traffic().staged_bytes, 0);
  const std::pair<ClientOptions, int64_t> paths[] = {
      {{}, 2},                                              // A call socket.
      {{.shared_memory = false}, 2},                        // A stream.
      {{.open_streams = false}, 2},                         // A unary RPC.
      {{.piece_bytes = 4096, .shared_memory = false}, 50},  // Inline chunks.
      {{.piece_bytes = 40'000}, kRowCount}};                // Staged chunks.
  for (const auto& [options, row_count] : paths) {
    const Client client = server_.Connect(options);
    Bytes output(row_count * 256);
    EXPECT_EQ(client.MlpInto(GetRows(row_count), experts_, absl::MakeSpan(output),
                             MakeOptions(row_count)),
              absl::OkStatus());
    EXPECT_TRUE(ByteView(output) == ByteView(expected.data).first(output.size())) << row_count;
    EXPECT_EQ(client.traffic().streamed_calls, row_count == 2 && options.open_streams);
  }
}

TEST_F(ClientMlpTest, ReloadsBanksAndResidentBiasAfterRestart) {
  const Tensor expected = client_.Mlp(GetRows(5), experts_, MakeOptions(5)).value();
  const RemoteBias bias = client_.LoadBias(bias_).value();
  EXPECT_EQ(client_.GetBias(bias.id())->spec().shape(), bias_.shape);
  EXPECT_THAT(client_.GetBank(bias.id()), FailsWith(kInvalidArgument, "GetBias"));
  experts_.gate_up_bias = experts_.down_bias = bias;
  server_.Stop();
  server_.Start();
  EXPECT_TRUE(client_.Mlp(GetRows(5), experts_, MakeOptions(5)).value() == expected);
}

TEST_F(ClientMlpTest, RejectsInvalidArgumentsByField) {
  EXPECT_THAT(client_.Mlp(GetRows(1), {}), FailsWith(kInvalidArgument, "down"));
  EXPECT_THAT(client_.Mlp(GetRows(1), experts_), FailsWith(kInvalidArgument, "experts"));
  indices_[1] = 4;
  EXPECT_THAT(client_.Mlp(GetRows(1), experts_, MakeOptions(1)),
              FailsWith(kInvalidArgument, "got 4"));
}

}  // namespace
}  // namespace narrowcast

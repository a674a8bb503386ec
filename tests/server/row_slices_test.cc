#include "server/scheduling/row_slices.h"

#include "tests/server/spy_backend.h"
#include "tests/server/test_data.h"
#include "tests/server/test_server.h"

namespace narrowcast::server {
namespace {

TEST(RowSlicesTest, UnevenSlicesOfExpertCallMatchWholeCall) {
  const TestServer server(MakeCpuBackend().value());
  const Quantized weights = server.Connect().Quantize(MakeRandomF32({3, 5, 32}), "mxfp8").value();
  const std::unique_ptr<Backend> backend = MakeCpuBackend().value();
  const Layout layout = Layout::Create("mxfp8", {3, 5, 32}).value();
  const auto bank =
      backend->Load(layout, {weights.data.data(), weights.scales.data(), nullptr}).value();
  const Tensor activations = MakeRandomF32({5, 32});
  const Tensor bias = MakeRandomF32({3, 5});
  const std::vector<int32_t> experts = {2, 0, 1, 1, 0, 2, 2, 1, 0, 0};
  const LinearPlan plan =
      PlanLinear(
          TensorSpec::Create(Dtype::kF32, {5, 32}, "activations").value(), layout,
          {Dtype::kBf16, TensorSpec::Create(Dtype::kF32, {3, 5}, "bias").value(),
           TensorSpec::Create(Dtype::kI32, {5, 2}, "experts").value(), AsBytes(experts).data()})
          .value();
  const auto run_slices = [&](int64_t slice_count) {
    Bytes output(plan.output.bytes(), 0xA5);
    const LinearCall call{&plan, activations.data.data(), bias.data.data(), output.data()};
    for (int64_t i = 0; i < slice_count; ++i) {
      EXPECT_EQ(RunLinearSlice(*backend, *bank, call, i, slice_count), absl::OkStatus());
    }
    return output;
  };
  for (const int64_t slice_count : {2, 3, 5}) EXPECT_EQ(run_slices(slice_count), run_slices(1));
}

TEST(RowSlicesTest, ServerRunsLongCallInSlices) {
  const auto backend = std::make_shared<SpyBackend>();
  const TestServer server(backend);
  const Client client = server.Connect();
  const RemoteBank bank =
      client.Load(client.Quantize(MakeRandomF32({2048, 2048}), "mxfp8").value()).value();
  const Tensor rows = MakeRandomF32({3, 2048});
  const Bytes expected = client.Linear(rows, bank).value().data;
  constexpr int64_t kRowCount = 8193;
  const int64_t bytes = kRowCount / 3 * std::ssize(rows.data);
  const SharedBuffer buffer = client.Allocate(2 * bytes).value();
  const ByteSpan input = buffer.bytes().first(bytes);
  const ByteSpan output = buffer.bytes().last(bytes);
  for (int64_t offset = 0; offset < bytes; offset += std::ssize(rows.data)) {
    std::ranges::copy(rows.data, input.begin() + offset);
  }
  const int initial_call_count = backend->call_count;
  ASSERT_EQ(client.LinearInto({Dtype::kF32, {kRowCount, 2048}, input}, bank, output),
            absl::OkStatus());
  EXPECT_EQ(backend->call_count - initial_call_count, 2);
  for (int64_t offset = 0; offset < bytes; offset += std::ssize(expected)) {
    ASSERT_TRUE(std::ranges::equal(output.subspan(offset, expected.size()), expected)) << offset;
  }
}

}  // namespace
}  // namespace narrowcast::server

// Small linear calls: call sockets, long-lived streams, batching, and isolation from large calls.
#include <future>

#include "absl/time/clock.h"
#include "narrowcast/fault.h"
#include "tests/server/spy_backend.h"
#include "tests/server/test_data.h"
#include "tests/server/test_server.h"

namespace narrowcast {
namespace {

class SmallCallsTest : public testing::Test {
 protected:
  RemoteBank LoadRandomBank(const Client& client, const Shape& shape = {1024, 512}) const {
    return client
        .Load(quantize_server_.Connect().Quantize(MakeRandomF32(shape), "fp4_planar").value())
        .value();
  }

  // Queues 16 concurrent calls, and expects each result to equal that of a sequential call.
  void ExpectBatchedMatchesSequential(const ServerOptions& options, const Shape& weight_shape) {
    const TestServer server(backend_, options);
    const Client client = server.Connect();
    const RemoteBank bank = LoadRandomBank(client, weight_shape);
    const Tensor bias = MakeRandomF32({weight_shape.begin(), weight_shape.end() - 1});
    const std::vector<int32_t> experts = {2, 0, 0, 2, 3, 3, 2, 0, 3};
    std::vector<Tensor> rows;
    std::vector<LinearOptions> linear_options(16);
    std::vector<Tensor> expected;
    for (int i = 0; i < 16; ++i) {
      const int64_t row_count = 1 + i % 2;
      rows.push_back(MakeRandomF32({row_count, 512}, i));
      if (i % 3 == 0) linear_options[i] = {.dtype = Dtype::kBf16, .bias = bias};
      if (weight_shape.size() == 3) {
        linear_options[i].experts = {
            Dtype::kI32, {row_count, 2}, AsBytes(experts).subspan(i % 5 * 4, row_count * 8)};
      }
      expected.push_back(client.Linear(rows[i], bank, linear_options[i]).value());
    }
    const int initial_call_count = backend_->call_count;
    backend_->SetBlocked(true);
    std::vector<std::future<absl::StatusOr<Tensor>>> results(16);
    for (int i = 0; i < 16; ++i) {
      results[i] = client.LinearAsync(rows[i], bank, linear_options[i]);
      EXPECT_TRUE(WaitUntil([&] {
        return backend_->call_count - initial_call_count + server.usage().queued_calls == i + 1 &&
               backend_->call_count > initial_call_count;
      }));
    }
    backend_->SetBlocked(false);
    for (int i = 0; i < 16; ++i) EXPECT_TRUE(results[i].get().value() == expected[i]) << i;
  }

  const std::shared_ptr<SpyBackend> backend_ = std::make_shared<SpyBackend>();
  const TestServer quantize_server_{MakeCpuBackend().value()};
  const Tensor row_ = MakeRandomF32({512});
};

TEST_F(SmallCallsTest, QueuedCallsAreBatchedWithIdenticalResults) {
  ExpectBatchedMatchesSequential({}, {1024, 512});
  EXPECT_EQ(backend_->max_batch_size, 15);
}

TEST_F(SmallCallsTest, QueuedExpertCallsAreBatched) {
  ExpectBatchedMatchesSequential({}, {4, 1024, 512});
  EXPECT_EQ(backend_->max_batch_size, 15);
}

TEST_F(SmallCallsTest, DisabledBatchingRunsCallsIndividually) {
  ExpectBatchedMatchesSequential({.batching = false}, {1024, 512});
  EXPECT_EQ(backend_->max_batch_size, 1);
}

TEST_F(SmallCallsTest, ExpiredCallIsRemovedFromBatch) {
  const TestServer server(backend_);
  const Client client = server.Connect();
  const RemoteBank bank = LoadRandomBank(client);
  const Tensor expected = client.Linear(row_, bank).value();
  backend_->SetBlocked(true);
  for (int i = 0; i < 2; ++i) {  // The first call expires while running, the second while queued.
    const auto expired =
        client.Linear(MakeRandomF32({512}, 9), bank, {.timeout = absl::Milliseconds(200)});
    EXPECT_TRUE(absl::IsDeadlineExceeded(expired.status()));
  }
  auto next_result = client.LinearAsync(row_, bank);
  EXPECT_TRUE(WaitUntil([&] { return server.usage().queued_calls == 2; }));
  absl::SleepFor(absl::Milliseconds(100));  // Lets the cancellations reach the server.
  backend_->SetBlocked(false);
  EXPECT_TRUE(next_result.get().value() == expected);
  EXPECT_EQ(backend_->max_batch_size, 1);
  EXPECT_TRUE(server.WaitUntilIdle());
}

TEST_F(SmallCallsTest, NotBlockedByLargeCalls) {
  std::promise<void> release;
  backend_->after_quantize = [released = release.get_future().share()](auto&, auto&) {
    released.wait();
  };
  const TestServer server(backend_);
  const Client client = server.Connect({.pieces_in_flight = 8});
  const RemoteBank bank = LoadRandomBank(client);
  const Tensor large = MakeRandomF32({4096, 1024});
  auto quantized = client.QuantizeAsync(large, "fp4_planar");
  EXPECT_TRUE(
      WaitUntil([&] { return backend_->call_count == 3 && server.usage().queued_calls > 0; }));
  EXPECT_TRUE(client.Linear(row_, bank, {.timeout = absl::Seconds(20)}).ok());
  release.set_value();
  EXPECT_TRUE(quantized.get().ok());
}

TEST_F(SmallCallsTest, StreamIsReusedAndMatchesUnaryCalls) {
  const TestServer server(backend_);
  const Client client = server.Connect({.shared_memory = false});
  const Client unary = server.Connect({.open_streams = false});
  const RemoteBank bank = client.GetBank(LoadRandomBank(client, {16, 512}).id()).value();
  for (uint32_t seed = 0; seed < 20; ++seed) {
    const Tensor row = MakeRandomF32({512}, seed);
    EXPECT_TRUE(client.Linear(row, bank).value() == unary.Linear(row, bank).value());
  }
  EXPECT_EQ(client.traffic().streamed_calls, 20);
  EXPECT_EQ(unary.traffic().streamed_calls, 0);
  EXPECT_EQ(server.usage().long_lived_bytes, 16 << 10);  // One idle stream.
  EXPECT_TRUE(client.DropBank(bank.id()).ok());
  EXPECT_EQ(server.usage().bank_bytes, 0);
  EXPECT_THAT(client.Linear(row_, bank), FailsWith(kNotFound, bank.id()));
}

TEST_F(SmallCallsTest, IdleStreamIsClosedAndReopened) {
  const TestServer server(backend_, {.stall_timeout = absl::Milliseconds(300)});
  const Client client = server.Connect({.shared_memory = false});
  const RemoteBank bank = LoadRandomBank(client);
  const Tensor expected = client.Linear(row_, bank).value();
  EXPECT_TRUE(WaitUntil([&] { return server.usage().long_lived_bytes == 0; }));
  for (int i = 0; i < 2; ++i) EXPECT_TRUE(client.Linear(row_, bank).value() == expected);
  EXPECT_EQ(client.traffic().streamed_calls, 2);
}

TEST_F(SmallCallsTest, SocketServesAllBanksAndMatchesUnaryCalls) {
  const TestServer server(backend_);
  const Client client = server.Connect();
  const Client unary = server.Connect({.open_streams = false});
  for (int64_t row_count = 1; row_count <= 20; ++row_count) {
    const RemoteBank bank = LoadRandomBank(client, {row_count, 512});
    EXPECT_TRUE(client.Linear(row_, bank).value() == unary.Linear(row_, bank).value());
  }
  EXPECT_TRUE(client.Cast(row_, Dtype::kBf16).value() == unary.Cast(row_, Dtype::kBf16).value());
  EXPECT_EQ(client.traffic().socket_calls, 21);
  EXPECT_EQ(client.traffic().streamed_calls, 20);
  EXPECT_EQ(unary.traffic().socket_calls, 0);
}

TEST_F(SmallCallsTest, SocketReportsElementErrorAndRemainsUsable) {
  const TestServer server(backend_);
  const Client client = server.Connect();
  Tensor invalid = row_;
  SetF32(invalid.data, 77, NAN);
  EXPECT_EQ(FaultIndex(client.Quantize(invalid, "mxfp8").status()), 77);
  EXPECT_TRUE(client.Quantize(row_, "mxfp8").ok());
  EXPECT_EQ(client.traffic().socket_calls, 1);
}

TEST_F(SmallCallsTest, SocketIsReopenedAfterIdleTimeoutAndRestart) {
  TestServer server(backend_, {.stall_timeout = absl::Milliseconds(300)});
  const Client client = server.Connect();
  const RemoteBank bank = LoadRandomBank(client);
  const Tensor expected = client.Linear(row_, bank).value();
  EXPECT_TRUE(WaitUntil([&] { return server.usage().long_lived_bytes == 0; }));
  EXPECT_TRUE(client.Linear(row_, bank).value() == expected);
  EXPECT_EQ(client.traffic().socket_calls, 2);
  server.Stop();
  server.Start();
  for (int i = 0; i < 2; ++i) EXPECT_TRUE(client.Linear(row_, bank).value() == expected);
  EXPECT_EQ(client.traffic().socket_calls, 3);  // The call that reloaded the bank used gRPC.
}

// If Stop waited for the stream, this test would exceed its timeout.
TEST_F(SmallCallsTest, StopDoesNotWaitForIdleStream) {
  TestServer server(backend_, {.stall_timeout = absl::Hours(1), .drain_timeout = absl::Hours(1)});
  const Client client = server.Connect();
  const RemoteBank bank = LoadRandomBank(client);
  const Tensor expected = client.Linear(row_, bank).value();
  server.Stop();
  server.Start();
  EXPECT_TRUE(client.Linear(row_, bank).value() == expected);
}

TEST_F(SmallCallsTest, FallsBackToUnaryWithoutStreamMemory) {
  const TestServer server(backend_, {.max_message_bytes = 1 << 20, .work_memory_bytes = 3 << 20});
  const Client client = server.Connect();
  EXPECT_TRUE(client.Linear(row_, LoadRandomBank(client)).ok());
  EXPECT_EQ(client.traffic().streamed_calls, 0);
}

}  // namespace
}  // namespace narrowcast

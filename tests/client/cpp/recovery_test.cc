// SDK behavior on bank eviction, server restarts, full queues and expired deadlines.
#include <future>
#include <thread>

#include "absl/time/clock.h"
#include "tests/server/spy_backend.h"
#include "tests/server/test_data.h"
#include "tests/server/test_server.h"

namespace narrowcast {
namespace {

using Futures = std::vector<std::future<absl::StatusOr<Tensor>>>;

class RecoveryTest : public testing::Test {
 protected:
  Quantized MakeWeights(const Client& client, uint32_t seed = 1) const {
    return client.Quantize(MakeRandomF32({256, 256}, seed), "block_fp8").value();
  }

  const std::shared_ptr<SpyBackend> backend_ = std::make_shared<SpyBackend>();
  const Tensor row_ = MakeRandomF32({256});
};

TEST_F(RecoveryTest, BankIdDependsOnGlobalScaleAndShape) {
  const TestServer server(backend_);
  const Client client = server.Connect();
  const Quantized weights = client.Quantize(MakeRandomF32({4, 32}), "nvfp4").value();
  Quantized doubled = weights;
  float global_scale = 0;
  std::memcpy(&global_scale, weights.global_scale.data(), sizeof(global_scale));
  SetF32(doubled.global_scale, 0, 2 * global_scale);
  Quantized reshaped = weights;
  reshaped.shape = {2, 64};
  for (const Quantized& variant : {weights, doubled, reshaped, weights}) {
    EXPECT_TRUE(client.Load(variant).ok());
  }
  EXPECT_EQ(client.ListBanks().value().size(), 3);
  EXPECT_EQ(backend_->load_count, 3);
}

TEST_F(RecoveryTest, BankIdMatchesSchemaAndIgnoresAliases) {
  const TestServer server(backend_);
  const Client client = server.Connect();
  const Bytes codes = {0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE};
  EXPECT_EQ(client.Load({"nvfp4", {1, 16}, {}, codes, {0x38}, {0, 0, 0x80, 0x3F}}).value().id(),
            "e2970e29d6f56ad7f3eabb8f29fa67d6324bbdc993154a9fa4ed8283f970653b");
  EXPECT_EQ(client.Load({"mxfp4", {1, 32}, {}, Bytes(16), {127}}).value().id(),
            client.Load({"fp4_planar", {1, 32}, Block{1, 32}, Bytes(16), {127}}).value().id());
}

TEST_F(RecoveryTest, ListBanksReadsAllPages) {
  const TestServer server(backend_);
  const Client client = server.Connect();
  for (int64_t rows = 1; rows <= 1001; ++rows) {
    ASSERT_TRUE(client.Load({"block_fp8", {1, 1}, Block{rows, 1}, {0}, {127}}).ok());
  }
  EXPECT_EQ(client.ListBanks().value().size(), 1001);
}

TEST_F(RecoveryTest, RestartReloadsBankOnceForAllThreads) {
  TestServer server(backend_);
  const Client client = server.Connect({.connect_timeout = absl::Seconds(30)});
  const RemoteBank bank = client.Load(MakeWeights(client)).value();
  const Tensor expected = client.Linear(row_, bank).value();
  server.Stop();
  Futures results(8);
  for (auto& result : results) result = client.LinearAsync(row_, bank);
  absl::SleepFor(absl::Milliseconds(100));
  backend_->SetBlocked(true);
  server.Start();
  // Blocking the first upload lets any duplicate upload from another thread start.
  EXPECT_TRUE(WaitUntil([&] { return backend_->load_count == 2; }));
  absl::SleepFor(absl::Milliseconds(300));
  EXPECT_LT(server.usage().work_bytes, 2 * bank.layout().bytes());
  backend_->SetBlocked(false);
  for (auto& result : results) EXPECT_TRUE(result.get().value() == expected);
  EXPECT_EQ(backend_->load_count, 2);
}

TEST_F(RecoveryTest, EvictedBankIsReloadedOnlyIfClientHasWeights) {
  const int64_t bytes = backend_->GetBankBytes(Layout::Create("block_fp8", {256, 256}).value());
  const TestServer server(backend_, {.bank_memory_bytes = bytes});
  const Client client = server.Connect();
  const RemoteBank first = client.Load(MakeWeights(client, 1)).value();
  const RemoteBank by_id = client.GetBank(first.id()).value();
  const Tensor expected = client.Linear(row_, by_id).value();
  const RemoteBank second = client.Load(MakeWeights(client, 2)).value();
  EXPECT_THAT(client.Linear(row_, by_id), FailsWith(kNotFound, first.id()));
  EXPECT_TRUE(client.Linear(row_, first).value() == expected);
  EXPECT_THAT(client.DropBank(second.id()), FailsWith(kNotFound, second.id()));
  EXPECT_TRUE(client.DropBank(first.id()).ok());
  EXPECT_EQ(server.usage().bank_bytes, 0);
  EXPECT_THAT(client.GetBank("no\nheader"), FailsWith(kNotFound, "\"no\\nheader\""));
}

TEST_F(RecoveryTest, OversizedBankErrorNamesLimitFlag) {
  const TestServer small_bank_memory(backend_, {.bank_memory_bytes = 50'000});
  const TestServer small_work_memory(backend_,
                                     {.max_message_bytes = 4096, .work_memory_bytes = 50'000});
  const Quantized weights = MakeWeights(small_bank_memory.Connect());
  EXPECT_THAT(small_bank_memory.Connect().Load(weights),
              FailsWith(kResourceExhausted, "--bank-memory"));
  EXPECT_THAT(small_work_memory.Connect().Load(weights),
              FailsWith(kResourceExhausted, "--work-memory"));
  EXPECT_TRUE(small_work_memory.WaitUntilIdle());
}

TEST_F(RecoveryTest, StoppedServerReturnsUnavailable) {
  TestServer server(backend_);
  const ClientOptions options{.connect_timeout = absl::Milliseconds(200)};
  const Client client = server.Connect(options);
  server.Stop();
  const auto is_unavailable = FailsWith(absl::StatusCode::kUnavailable, "no server responds at");
  EXPECT_THAT(client.Cast(row_, Dtype::kF16), is_unavailable);
  EXPECT_THAT(Client::Connect(server.address(), options), is_unavailable);
}

TEST_F(RecoveryTest, ExpiredCallDoesNotReachBackend) {
  const TestServer server(backend_, {.workers = 1});
  const Client client = server.Connect();
  backend_->SetBlocked(true);
  auto first = client.CastAsync(row_, Dtype::kF16);
  EXPECT_TRUE(WaitUntil([&] { return backend_->call_count == 1; }));
  constexpr absl::Duration kTimeout = absl::Milliseconds(500);
  auto expired = client.CastAsync(row_, Dtype::kF16, {.timeout = kTimeout});
  EXPECT_TRUE(WaitUntil([&] { return server.usage().queued_calls == 1; }));
  // The server's deadline is later than the client's: it starts on arrival, and gRPC rounds it up.
  const absl::Time server_deadline_bound = absl::Now() + 1.2 * kTimeout;
  EXPECT_TRUE(absl::IsDeadlineExceeded(expired.get().status()));
  EXPECT_TRUE(client.ListBanks().ok());  // The blocked worker does not block gRPC's threads.
  absl::SleepFor(server_deadline_bound - absl::Now());
  backend_->SetBlocked(false);
  EXPECT_TRUE(first.get().ok());
  EXPECT_TRUE(server.WaitUntilIdle());
  EXPECT_EQ(backend_->call_count, 1);
}

TEST_F(RecoveryTest, ProbeDoesNotEndCallOnBusyServer) {
  const TestServer server(backend_, {.workers = 1});
  const Client client = server.Connect({.connect_timeout = absl::Milliseconds(300)});
  backend_->SetBlocked(true);
  auto result = client.CastAsync(row_, Dtype::kF16);
  absl::SleepFor(absl::Milliseconds(2700));  // Longer than the wait for a probe plus its timeout.
  backend_->SetBlocked(false);
  EXPECT_TRUE(result.get().ok());
  EXPECT_EQ(backend_->call_count, 1);
}

TEST_F(RecoveryTest, CallsWaitForMemoryAndRetryWhenQueueIsFull) {
  const TestServer server(
      backend_, {.max_message_bytes = 8192, .work_memory_bytes = 3 * 8192, .max_waiting_calls = 2});
  const Client client = server.Connect();
  backend_->SetBlocked(true);
  Futures results(6);
  for (auto& result : results) result = client.CastAsync(row_, Dtype::kF16);
  EXPECT_TRUE(
      WaitUntil([&] { return server.usage().waiting_calls == 2 && backend_->call_count > 0; }));
  EXPECT_EQ(backend_->call_count, 1);
  backend_->SetBlocked(false);
  for (auto& result : results) EXPECT_TRUE(result.get().ok());
  EXPECT_TRUE(server.WaitUntilIdle());
}

TEST_F(RecoveryTest, StopCompletesInFlightCall) {
  TestServer server(backend_);
  backend_->SetBlocked(true);
  auto result = server.Connect().CastAsync(row_, Dtype::kF16);
  EXPECT_TRUE(WaitUntil([&] { return backend_->call_count == 1; }));
  const std::jthread stop_thread([&] { server.Stop(); });
  absl::SleepFor(absl::Milliseconds(100));
  backend_->SetBlocked(false);
  EXPECT_TRUE(result.get().ok());
}

// The deadlines range from before the request is sent to after the response arrives.
TEST_F(RecoveryTest, RandomDeadlinesKeepResultsCorrectAndServerIdle) {
  const TestServer server(backend_, {.max_message_bytes = 256 << 10,
                                     .work_memory_bytes = 1 << 20,
                                     .bank_memory_bytes = 200'000,
                                     .max_waiting_calls = 4});
  const Client client = server.Connect();
  const auto run_calls = [&](uint32_t seed) {
    std::mt19937 random(seed);
    const Tensor input = MakeRandomF32({256, 256}, seed);
    const Quantized weights = client.Quantize(input, "block_fp8").value();
    const RemoteBank bank = client.Load(weights).value();
    const Tensor expected_output = client.Linear(row_, bank).value();
    for (int i = 0; i < 60; ++i) {
      const Timeout timeout = absl::Microseconds(1 << (5 + random() % 11));
      const auto quantized = client.Quantize(Tensor(input), "block_fp8", {.timeout = timeout});
      EXPECT_TRUE(quantized.ok() ? *quantized == weights
                                 : absl::IsDeadlineExceeded(quantized.status()))
          << quantized.status();
      const auto result = client.Linear(row_, bank, {.timeout = timeout});
      EXPECT_TRUE(result.ok() ? *result == expected_output
                              : absl::IsDeadlineExceeded(result.status()))
          << result.status();
    }
  };
  {
    std::vector<std::jthread> threads(6);
    for (uint32_t seed = 0; seed < 6; ++seed) threads[seed] = std::jthread(run_calls, seed);
  }
  EXPECT_TRUE(server.WaitUntilIdle());
  EXPECT_TRUE(client.Cast(row_, Dtype::kF16).ok());
}

}  // namespace
}  // namespace narrowcast

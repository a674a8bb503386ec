// Tests the server's shared state under concurrency. ThreadSanitizer fails the program on a data
// race.
#include <spdlog/spdlog.h>

#include <atomic>
#include <cstdlib>
#include <future>
#include <numeric>
#include <random>
#include <thread>

#include "gtest/gtest.h"
#include "narrowcast/cancellation_scope.h"
#include "narrowcast/cpu/thread_pool.h"
#include "server/memory/memory_budget.h"
#include "server/rpc/watchdog.h"
#include "server/scheduling/batcher.h"

namespace narrowcast::server {
namespace {

void RunOnThreads(int count, const std::function<void(int)>& task) {
  std::vector<std::jthread> threads(count);
  for (int i = 0; i < count; ++i) threads[i] = std::jthread(task, i);
}

struct AddendBank : Bank {
  explicit AddendBank(uint8_t addend)
      : Bank(Layout::Create("mxfp8", {1, 32}).value()), addend(addend) {}
  uint8_t addend;
};

// Linear outputs one byte, the activation plus the bank's addend, computed on a thread pool.
class AddingBackend : public Backend {
 public:
  Device device() const override { return {}; }
  absl::Status Quantize(const QuantizePlan&, const uint8_t*, const MutablePlanes&) override {
    return {};
  }
  absl::Status Dequantize(const DequantizePlan&, const Planes&, uint8_t*) override { return {}; }
  absl::Status Cast(const CastPlan&, const uint8_t*, uint8_t*) override { return {}; }
  absl::Status Mlp(const Projections<const Bank*>&, absl::Span<const MlpCall>) override {
    return {};
  }
  absl::Status ValidateWeights(const Layout&, const Planes&) override { return {}; }
  int64_t GetBankBytes(const Layout&) const override { return 0; }
  absl::StatusOr<std::unique_ptr<Bank>> Load(const Layout&, const Planes&) override {
    return nullptr;
  }
  absl::Status Linear(const Bank& bank, absl::Span<const LinearCall> calls) override {
    pool_.ParallelFor(std::ssize(calls), 1 << 20, [&](int64_t begin, int64_t end) {
      for (const LinearCall& call : calls.subspan(begin, end - begin)) {
        *call.output = *call.activations + static_cast<const AddendBank&>(bank).addend;
      }
    });
    return {};
  }

 private:
  cpu::ThreadPool pool_{3};
};

TEST(RaceDeathTest, DetectsInjectedDataRace) {
  const auto trigger_race = [] {
    [[maybe_unused]] static volatile int unguarded = 0;
    std::atomic<bool> is_written = false;
    std::thread writer_thread([&] {
      unguarded = 1;
      is_written.store(true, std::memory_order_relaxed);
    });
    while (!is_written.load(std::memory_order_relaxed)) std::this_thread::yield();
    unguarded = 2;
    writer_thread.join();
    std::exit(0);
  };
  EXPECT_EXIT(trigger_race(), testing::ExitedWithCode(66), "data race");
}

// Connects the stages of a call in the same order as the service.
TEST(RaceTest, CallsPassThroughBudgetStoreQueueAndBatcher) {
  spdlog::set_level(spdlog::level::warn);
  AddingBackend backend;
  BankStore banks(1 << 20, /*max_count=*/3);
  MemoryBudget budget(10, 100);
  Watchdog watchdog(std::chrono::milliseconds(1));
  std::atomic<int64_t> batched_count = 0;
  std::atomic<int64_t> completed_count = 0;
  Batcher batcher(backend, 2, true, [&](int64_t calls) { batched_count += calls; });
  WorkQueue queue(2);
  RunOnThreads(12, [&](int seed) {
    std::mt19937 random(seed);
    for (int i = 0; i < 300; ++i) {
      const auto addend = static_cast<uint8_t>(random() % 5);
      const auto input = static_cast<uint8_t>(random() % 200);
      uint8_t output = 0;
      std::atomic<bool> is_expired = false;
      Watchdog::Timer timer(watchdog, [&](bool) { is_expired = true; });
      timer.Start();
      const auto completion = std::make_shared<std::promise<bool>>();
      const Dispatch dispatch = random() % 2 == 0 ? Dispatch::kWorker : Dispatch::kCallerIfReady;
      const auto multiply = [&, completion, dispatch] {
        auto bank = banks.Add(std::to_string(addend), 1,
                              [&] { return std::make_unique<AddendBank>(addend); });
        if (!bank.ok()) return completion->set_value(false);
        batcher.Push(
            seed % 3,
            {{.banks = {.up = *std::move(bank)}},
             1,
             [&]() -> absl::StatusOr<BatchedCall> {
               return LinearCall{nullptr, &input, nullptr, &output};
             },
             [completion](const absl::Status& status) { completion->set_value(status.ok()); }},
            dispatch);
      };
      std::future<bool> succeeded = completion->get_future();
      MemoryBudget::Reservation reservation(budget, MemoryBudget::Lifetime::kCall, seed % 3);
      ASSERT_TRUE(
          reservation.Request(1, [&queue, seed, multiply] { queue.Push(seed % 3, multiply); })
              .ok());
      if (random() % 8 == 0) banks.Drop(std::to_string(addend)).IgnoreError();
      if ((random() % 8 == 0 && reservation.CancelWait()) || !succeeded.get()) continue;
      EXPECT_EQ(output, input + addend);
      ++completed_count;
    }
  });
  EXPECT_GT(completed_count, 1000);
  EXPECT_EQ(batched_count, completed_count);
  EXPECT_GT(banks.stats().eviction_count, 0);
  EXPECT_LE(banks.stats().resident_count, 3);
  EXPECT_EQ(budget.used_bytes() + budget.waiter_count() + queue.size() + batcher.size(), 0);
}

TEST(RaceTest, ConcurrentCallersShareThreadPool) {
  cpu::ThreadPool pool(4);
  RunOnThreads(6, [&](int) {
    for (int count = 1; count < 200; ++count) {
      std::vector<int> visit_counts(count);
      pool.ParallelFor(count, 1 << 22, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) ++visit_counts[i];
      });
      ASSERT_EQ(visit_counts, std::vector<int>(count, 1));
    }
  });
}

TEST(RaceTest, CancelledLoopStopsAfterOneRangePerThread) {
  for (const int threads : {1, 3}) {
    cpu::ThreadPool pool(threads);
    std::atomic<bool> is_cancelled = false;
    std::atomic<int64_t> visit_count = 0;
    const auto visit = [&](int64_t begin, int64_t end) {
      visit_count += end - begin;
      is_cancelled = true;
    };
    {
      const CancellationScope cancellation_scope(&is_cancelled);
      pool.ParallelFor(1000, int64_t{1} << 40, visit);
      pool.ParallelFor(1000, 1, visit);
    }
    EXPECT_LE(visit_count.exchange(0), threads);
    pool.ParallelFor(1000, int64_t{1} << 40, visit);
    EXPECT_EQ(visit_count, 1000);
  }
}

}  // namespace
}  // namespace narrowcast::server

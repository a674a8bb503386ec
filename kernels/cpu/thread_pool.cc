#include "narrowcast/cpu/thread_pool.h"

#include <algorithm>
#include <chrono>
#include <system_error>

#include "hwy/cache_control.h"
#include "kernels/cpu/float_mode.h"
#include "narrowcast/cancellation_scope.h"

namespace narrowcast::cpu {
namespace {

// The minimum work that amortizes waking a thread.
constexpr int64_t kWorkPerThread = 1 << 17;
constexpr int64_t kMinWorkPerRange = 1 << 14;
// Limits the interval between cancellation checks to tens of milliseconds.
constexpr int64_t kMaxWorkPerRange = 1 << 26;

// Spins until `is_done()`, for at most the approximate latency of a thread wake-up. A yield can
// give the CPU to another process's spinning thread for milliseconds, so short waits avoid it.
void SpinUntil(const auto& is_done) {
  using namespace std::chrono_literals;
  const auto start = std::chrono::steady_clock::now();
  while (!is_done()) {
    const auto elapsed = std::chrono::steady_clock::now() - start;
    if (elapsed > 50us) return;
    elapsed < 20us ? hwy::Pause() : std::this_thread::yield();
  }
}

// The pool's critical sections are far shorter than the sleep of a contended std::mutex.
void LockWithSpinning(std::unique_lock<std::mutex>& lock) {
  SpinUntil([&] { return lock.try_lock(); });
  if (!lock.owns_lock()) lock.lock();
}

}  // namespace

// Each thread processes one partition in order, for sequential memory access. It then steals ranges
// from the other partitions.
struct ThreadPool::Loop {
  struct alignas(64) Partition {
    std::atomic<int64_t> next;
    int64_t end;
  };

  Body body;
  int64_t min_range;
  int64_t max_range;
  const std::atomic<bool>* cancelled;
  std::vector<Partition> partitions;
  std::atomic<size_t> joined_count = 0;
  std::atomic<int> active_workers = 0;
};

ThreadPool::ThreadPool(int threads) {
  for (int i = 1; i < threads; ++i) {
    try {
      workers_.emplace_back([this] { RunWorker(); });
    } catch (const std::system_error&) {
      break;  // Results do not depend on the thread count.
    }
  }
}

ThreadPool::~ThreadPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  loop_posted_.notify_all();
}

void ThreadPool::DrainLoop(Loop& loop) {
  const size_t first_partition = loop.joined_count++;
  for (size_t i = 0; i < loop.partitions.size(); ++i) {
    Loop::Partition& partition = loop.partitions[(first_partition + i) % loop.partitions.size()];
    int64_t begin = partition.next.load(std::memory_order_relaxed);
    while (begin < partition.end) {
      if (loop.cancelled != nullptr && *loop.cancelled) return;
      // Ranges shrink, so that all threads finish together.
      const int64_t length =
          std::clamp((partition.end - begin) / 4, loop.min_range, loop.max_range);
      const int64_t end = std::min(begin + length, partition.end);
      if (partition.next.compare_exchange_weak(begin, end, std::memory_order_relaxed)) {
        loop.body(begin, end);
        begin = end;
      }
    }
  }
}

void ThreadPool::ParallelFor(int64_t count, int64_t work, Body body) {
  const std::atomic<bool>* cancelled = CancellationScope::flag();
  if (count == 0 || (cancelled != nullptr && *cancelled)) return;
  const int64_t partition_count = std::min({int64_t{thread_count()}, count, work / kWorkPerThread});
  if (partition_count <= 1 && work <= kMaxWorkPerRange) return body(0, count);

  Loop loop{body, std::max<int64_t>(count / (work / kMinWorkPerRange), 1),
            std::max<int64_t>(count / (work / kMaxWorkPerRange + 1), 1), cancelled,
            std::vector<Loop::Partition>(partition_count)};
  for (int64_t i = 0, begin = 0; i < partition_count; ++i) {
    loop.partitions[i].next = begin;
    loop.partitions[i].end = begin += (count - begin) / (partition_count - i);
  }
  std::unique_lock lock(mutex_, std::defer_lock);
  LockWithSpinning(lock);
  loops_.push_back(&loop);
  lock.unlock();
  ++post_count_;
  for (int64_t i = 1; i < partition_count; ++i) loop_posted_.notify_one();
  DrainLoop(loop);

  SpinUntil([&] { return loop.active_workers.load() == 0; });
  LockWithSpinning(lock);
  std::erase(loops_, &loop);
  worker_finished_.wait(lock, [&] { return loop.active_workers.load() == 0; });
}

void ThreadPool::RunWorker() {
  const DefaultFloatMode mode;
  std::unique_lock lock(mutex_);
  while (true) {
    loop_posted_.wait(lock, [&] { return stopping_ || !loops_.empty(); });
    if (stopping_) return;
    Loop& loop = *loops_.front();
    ++loop.active_workers;
    lock.unlock();
    DrainLoop(loop);
    LockWithSpinning(lock);
    std::erase(loops_, &loop);
    --loop.active_workers;
    worker_finished_.notify_all();
    if (loops_.empty()) {
      // Loops arrive in bursts, so the worker spins briefly before it blocks.
      const uint64_t last_post_count = post_count_;
      lock.unlock();
      SpinUntil([&] { return post_count_ != last_post_count; });
      LockWithSpinning(lock);
    }
  }
}

}  // namespace narrowcast::cpu

#include "server/scheduling/work_queue.h"

#include <latch>
#include <string>

#include "gtest/gtest.h"

namespace narrowcast::server {
namespace {

TEST(WorkQueue, RunsTasksOfOneClientInOrderBeforeDestruction) {
  std::string run_order;
  {
    WorkQueue queue(1);
    for (const char name : {'a', 'b', 'c'}) queue.Push(1, [&, name] { run_order += name; });
  }
  EXPECT_EQ(run_order, "abc");
}

TEST(WorkQueue, LimitsSpareThreadsAndReservesOneForTinyTasks) {
  constexpr int kThreadCount = 1 + WorkQueue::kMaxSpareThreads;
  std::latch started(kThreadCount), released(1);
  WorkQueue queue(1);
  for (int client = 1; client <= kThreadCount; ++client) {
    queue.Push(client, [&] {
      started.count_down();
      released.wait();
    });
    queue.Push(client, [] {});
  }
  queue.Push(kThreadCount + 1, [] {});
  started.wait();
  EXPECT_EQ(queue.size(), kThreadCount + 1);
  queue.Push(WorkQueue::kTinyTasks, [&] { released.count_down(); });
}

TEST(FairQueue, PopsEligibleClientsInRoundRobinOrder) {
  FairQueue<char> queue;
  for (const char item : std::string("aaaxbbc")) queue.Push(item, item);
  std::string order;
  while (const auto item = queue.PopIf([](ClientId client, char) { return client != 'x'; })) {
    order += *item;
  }
  EXPECT_EQ(order, "abcaba");
  EXPECT_EQ(queue.size(), 1);
}

TEST(WorkQueue, TracksOwnerOfWaitingTinyTask) {
  std::latch release_latch(1);
  WorkQueue queue(1);
  for (int i = 0; i < 2; ++i) queue.Push(1, [&] { release_latch.wait(); }, /*is_tiny=*/true);
  EXPECT_TRUE(queue.HasWaitingTask(1, /*is_tiny=*/true));
  EXPECT_FALSE(queue.HasWaitingTask(2, /*is_tiny=*/true));
  EXPECT_FALSE(queue.HasWaitingTask(1));
  release_latch.count_down();
}

TEST(WorkQueueTest, RunsReadyTaskOnCallerAndQueuesOthersBehindIt) {
  std::thread::id first_thread, second_thread;
  {
    WorkQueue queue(1);
    const auto push_second_task = [&] {
      first_thread = std::this_thread::get_id();
      queue.Push(
          1, [&] { second_thread = std::this_thread::get_id(); }, false, Dispatch::kCallerIfReady);
      EXPECT_EQ(queue.size(), 1);
    };
    queue.Push(1, push_second_task, false, Dispatch::kCallerIfReady);
  }
  EXPECT_EQ(first_thread, std::this_thread::get_id());
  EXPECT_NE(second_thread, first_thread);
  EXPECT_NE(second_thread, std::thread::id());
}

}  // namespace
}  // namespace narrowcast::server

#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "server/scheduling/fair_queue.h"

namespace narrowcast::server {

enum class Dispatch : uint8_t {
  kWorker,
  // A task that need not wait runs on the calling thread, which avoids waking two threads. It
  // counts as a running task, as it would on a worker.
  kCallerIfReady,
};

// Runs tasks on worker threads, so that gRPC's threads never compute. Clients get the workers in
// round-robin order. A client with no running task does not wait for a worker: its task starts on a
// spare thread, and the kernel time-slices it with the running tasks, however long those are.
//
// The queue is unbounded, because each task holds a reservation of the memory budget. It is
// thread-safe, and its destructor runs the remaining tasks.
class WorkQueue {
 public:
  // The client of every task that takes only microseconds. One more thread is reserved for it.
  static constexpr ClientId kTinyTasks = 0;
  static constexpr int kMaxSpareThreads = 32;

  // Starts one thread, and throws std::system_error if it cannot. Other threads start on demand. If
  // one cannot be started, its task waits for an existing thread.
  explicit WorkQueue(int worker_count);
  ~WorkQueue();

  // A tiny task is scheduled as a task of kTinyTasks.
  void Push(ClientId owner, absl::AnyInvocable<void()> task, bool is_tiny = false,
            Dispatch dispatch = Dispatch::kWorker);

  // Returns the number of tasks that have not started.
  int64_t size() const;
  int64_t CountWaitingTasks(ClientId client) const;
  bool HasWaitingTask(ClientId owner, bool is_tiny = false) const;

 private:
  struct Task {
    ClientId client;  // `owner`, or kTinyTasks.
    ClientId owner;
    absl::AnyInvocable<void()> run;
  };

  // These three methods need `mutex_`.
  bool CanSchedule(ClientId client) const;
  void ScheduleTask(Task task);
  void WakeThread();

  // Releases `lock` while `task` runs, and then schedules the tasks that have become ready.
  void RunTask(Task task, std::unique_lock<std::mutex>& lock, bool is_worker);
  void RunWorkerLoop();

  const int worker_count_;
  mutable std::mutex mutex_;
  std::condition_variable task_scheduled_;
  std::condition_variable became_idle_;
  FairQueue<Task> waiting_tasks_;
  std::deque<Task> scheduled_tasks_;      // Any free thread may start these.
  std::vector<ClientId> active_clients_;  // One entry for each scheduled or running task.
  bool is_closed_ = false;
  std::vector<std::jthread> threads_;  // Declared last, so that they are joined first.
};

// Returns the status of `task`, or RESOURCE_EXHAUSTED if `task` throws std::bad_alloc.
absl::Status CatchBadAlloc(absl::FunctionRef<absl::Status()> task);

}  // namespace narrowcast::server

#include "server/scheduling/work_queue.h"

#include <algorithm>
#include <exception>
#include <new>
#include <utility>

namespace narrowcast::server {

WorkQueue::WorkQueue(int worker_count) : worker_count_(worker_count) {
  threads_.emplace_back([this] { RunWorkerLoop(); });
}

WorkQueue::~WorkQueue() {
  std::unique_lock lock(mutex_);
  became_idle_.wait(lock, [this] { return active_clients_.empty(); });
  is_closed_ = true;
  task_scheduled_.notify_all();
}

void WorkQueue::Push(ClientId owner, absl::AnyInvocable<void()> task, bool is_tiny,
                     Dispatch dispatch) {
  const ClientId client = is_tiny ? kTinyTasks : owner;
  std::unique_lock lock(mutex_);
  // No waiting task can be scheduled in the current state, so this task overtakes none.
  if (!CanSchedule(client)) return waiting_tasks_.Push(client, {client, owner, std::move(task)});
  if (dispatch == Dispatch::kCallerIfReady) {
    active_clients_.push_back(client);
    return RunTask({client, owner, std::move(task)}, lock, /*is_worker=*/false);
  }
  ScheduleTask({client, owner, std::move(task)});
  WakeThread();
}

int64_t WorkQueue::size() const {
  const std::lock_guard lock(mutex_);
  return waiting_tasks_.size() + std::ssize(scheduled_tasks_);
}

int64_t WorkQueue::CountWaitingTasks(ClientId client) const {
  const std::lock_guard lock(mutex_);
  return waiting_tasks_.CountItems(client);
}

bool WorkQueue::HasWaitingTask(ClientId owner, bool is_tiny) const {
  const std::lock_guard lock(mutex_);
  return waiting_tasks_.ContainsIf(is_tiny ? kTinyTasks : owner,
                                   [owner](const Task& task) { return task.owner == owner; });
}

bool WorkQueue::CanSchedule(ClientId client) const {
  const int64_t active_count = std::ssize(active_clients_);
  if (active_count < worker_count_) return true;
  if (std::ranges::contains(active_clients_, client)) return false;
  return client == kTinyTasks || active_count < worker_count_ + kMaxSpareThreads;
}

void WorkQueue::ScheduleTask(Task task) {
  active_clients_.push_back(task.client);
  scheduled_tasks_.push_back(std::move(task));
}

void WorkQueue::WakeThread() {
  task_scheduled_.notify_one();
  if (threads_.size() >= active_clients_.size()) return;
  try {
    threads_.emplace_back([this] { RunWorkerLoop(); });
  } catch (const std::exception&) {
    return;  // An existing thread runs the task.
  }
}

void WorkQueue::RunTask(Task task, std::unique_lock<std::mutex>& lock, bool is_worker) {
  lock.unlock();
  std::exchange(task.run, nullptr)();
  lock.lock();
  active_clients_.erase(std::ranges::find(active_clients_, task.client));
  const auto can_schedule = [this](ClientId client, const Task&) { return CanSchedule(client); };
  while (std::optional<Task> next_task = waiting_tasks_.PopIf(can_schedule)) {
    ScheduleTask(*std::move(next_task));
    if (!is_worker || scheduled_tasks_.size() > 1) WakeThread();  // A worker takes the first one.
  }
  if (active_clients_.empty()) became_idle_.notify_all();
}

void WorkQueue::RunWorkerLoop() {
  std::unique_lock lock(mutex_);
  while (true) {
    task_scheduled_.wait(lock, [this] { return is_closed_ || !scheduled_tasks_.empty(); });
    if (is_closed_) return;
    Task task = std::move(scheduled_tasks_.front());
    scheduled_tasks_.pop_front();
    RunTask(std::move(task), lock, /*is_worker=*/true);
  }
}

absl::Status CatchBadAlloc(absl::FunctionRef<absl::Status()> task) {
  try {
    return task();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError(
        "the server is out of memory; lower its --work-memory or --bank-memory");
  }
}

}  // namespace narrowcast::server

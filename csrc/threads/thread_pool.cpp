#include "threads/thread_pool.h"

#include <atomic>

#include "platform/cores.h"
#include "platform/cpu.h"
#include "platform/process.h"
#include "platform/scheduler.h"
#include "threads/contention.h"

namespace fastlstm {
namespace {

struct TaskRequest {
  Executor::Task task;  // null terminates the worker
  void* data;
  ThreadHandle caller;
};

class alignas(2 * kCacheLineBytes) Worker {
 public:
  explicit Worker(int index) : index_(index), thread_([this] { run_worker_loop(); }) {}
  ~Worker() {
    post_request({});
    thread_.join();
  }

  void post_request(const TaskRequest& request) {
    request_ = request;
    if (state_.exchange(kPosted, std::memory_order_acq_rel) == kSleeping) wake_semaphore_.post();
  }

  // Returns false if the worker has already started the task.
  bool try_cancel() {
    return state_.load(std::memory_order_relaxed) == kPosted && try_transition(kPosted, kIdle);
  }

  void wait_for_task() const {
    for (int spins = 0; state_.load(std::memory_order_acquire) == kRunning; ++spins) {
      cpu_relax();
      if (spins > kSpinsPerYield) std::this_thread::yield();
    }
  }

 private:
  enum WorkerState { kIdle, kSleeping, kPosted, kRunning };
  static constexpr int kSpinsPerYield = 1024;

  bool try_transition(WorkerState from, WorkerState to) {
    return state_.compare_exchange_strong(from, to, std::memory_order_acq_rel,
                                          std::memory_order_relaxed);
  }

  // Returns the approximate current time.
  Clock::time_point wait_for_request() {
    constexpr int kSpinsPerClockRead = 64;
    auto idle_since = Clock::now();
    auto now = idle_since;
    for (int spins = 1;
         state_.load(std::memory_order_relaxed) != kPosted || !try_transition(kPosted, kRunning);
         ++spins) {
      cpu_relax();
      if (spins % kSpinsPerClockRead != 0) continue;
      // The caller may need this core.
      if (spins % kSpinsPerYield == 0) std::this_thread::yield();
      now = Clock::now();
      if (now - idle_since < kSpinTime || !try_transition(kIdle, kSleeping)) continue;
      wake_semaphore_.wait();
      now = idle_since = Clock::now();
    }
    return now;
  }

  void run_worker_loop() {
    Clock::time_point affinity_expiry;
    while (true) {
      const auto now = wait_for_request();
      if (!request_.task) return;
      if (now >= affinity_expiry) {
        copy_thread_affinity(request_.caller);
        affinity_expiry = now + std::chrono::milliseconds(10);
      }
      request_.task(request_.data, index_);
      state_.store(kIdle, std::memory_order_release);
    }
  }

  std::atomic<WorkerState> state_{kIdle};
  TaskRequest request_;
  int index_;
  Semaphore wake_semaphore_;
  std::thread thread_;
};

struct ThreadPool {
  alignas(kCacheLineBytes) std::atomic<bool> is_locked{false};
  std::vector<std::unique_ptr<Worker>> workers;
  bool is_reserved = false;

  bool try_lock() { return !is_locked.exchange(true, std::memory_order_acquire); }
  void unlock() { is_locked.store(false, std::memory_order_release); }

  // Returns the number of available workers, at most `requested_count`.
  int start_workers(int requested_count) {
    try {
      while (int(workers.size()) < requested_count)
        workers.push_back(std::make_unique<Worker>(int(workers.size()) + 1));
    } catch (const std::exception&) {
      // Thread creation failed, so the caller runs the remaining tasks.
    }
    return int(min_index(requested_count, Index(workers.size())));
  }
};

// Intentionally leaked: other threads may still be running during process exit. Idle workers are
// joined before fork(), because Python warns if a multithreaded process forks. The child always
// creates a new pool.
ThreadPool*& get_thread_pool() {
  static ThreadPool* pool = [] {
    const auto join_workers = [] {
      if (!get_thread_pool()->try_lock()) return;
      if (!get_thread_pool()->is_reserved) get_thread_pool()->workers.clear();
      get_thread_pool()->unlock();
    };
    register_fork_handlers(
        {.before = join_workers, .in_child = [] { get_thread_pool() = new ThreadPool; }});
    return new ThreadPool;
  }();
  return pool;
}

}  // namespace

void reserve_thread_pool(int count) {
  ThreadPool& pool = *get_thread_pool();
  if (count < 2) return;
  while (!pool.try_lock()) std::this_thread::sleep_for(kSpinTime);
  pool.start_workers(count - 1);
  pool.is_reserved = true;
  pool.unlock();
}

void run_on_thread_pool(int count, Executor::Task task, void* data) {
  ThreadPool& pool = *get_thread_pool();
  const bool has_lock = pool.try_lock();
  const int worker_count = has_lock ? pool.start_workers(count - 1) : 0;
  for (int i = 0; i < worker_count; ++i)
    pool.workers[i]->post_request({task, data, get_current_thread_handle()});
  for (int index = 0; index < count; ++index) {
    if (index == 0 || index > worker_count || pool.workers[index - 1]->try_cancel())
      task(data, index);
  }
  for (int i = 0; i < worker_count; ++i) pool.workers[i]->wait_for_task();
  if (has_lock) pool.unlock();
}

}  // namespace fastlstm

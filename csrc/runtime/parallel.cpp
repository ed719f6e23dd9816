#include "runtime/parallel.h"

#include <algorithm>
#include <memory>
#include <thread>

#include "platform/float_mode.h"
#include "platform/scheduler.h"

namespace fastlstm {
namespace {

// Takes the minimum of two measurements, in case a thread was preempted during one.
void measure_barrier(Thread& thread, ContentionMonitor& contention_monitor) {
  constexpr int kPhaseCount = 8;
  Team& team = thread.get_global_team();
  auto min_duration = Clock::duration::max();
  for (int repetition = 0; repetition < 2; ++repetition) {
    const auto start = Clock::now();
    bool all_participated = true;
    for (int phase = 0; phase < kPhaseCount; ++phase) {
      Index executed_count = 0;
      team.parallel_for([&](TeamTask) { ++executed_count; });
      all_participated &= executed_count == 1;
    }
    if (all_participated) min_duration = std::min(min_duration, Clock::now() - start);
  }
  if (thread.index() == 0 && min_duration < Clock::duration::max())
    contention_monitor.record_barrier_latency(Nanoseconds(min_duration).count() / kPhaseCount);
}

void update_atomic_max(std::atomic<Clock::duration>& maximum, Clock::duration value) {
  for (auto observed = maximum.load();
       observed < value && !maximum.compare_exchange_weak(observed, value);)
    continue;
}

// Runs task(index, is_caller) on the executor, and records the timing in the contention monitor.
void run_and_record_timing(Context::Impl& context, int thread_count, Clock::time_point start,
                           auto task) {
  // Workers write here only for long waits or CPU times, since each write transfers a cache line.
  struct alignas(kCacheLineBytes) {
    std::atomic<Clock::duration> max_wait_time{};
    std::atomic<Clock::duration> negated_min_cpu_time{Clock::duration::min()};
    alignas(kCacheLineBytes) Clock::duration caller_time{};
    int caller_task_count = 0;
  } statistics;
  const bool measures_cpu_time = context.contention_monitor.should_measure_cpu_time(start);
  auto timed_task = [&statistics, task, measures_cpu_time,
                     caller_id = std::this_thread::get_id()](int index) {
    const bool is_caller = std::this_thread::get_id() == caller_id;
    const auto task_start = is_caller ? Clock::now() : Clock::time_point{};
    const auto cpu_start = measures_cpu_time ? get_thread_cpu_time() : Clock::duration{};
    if (const Clock::duration wait_time = task(index, is_caller); wait_time.count() > 0)
      update_atomic_max(statistics.max_wait_time, wait_time);
    if (measures_cpu_time)
      update_atomic_max(statistics.negated_min_cpu_time, cpu_start - get_thread_cpu_time());
    if (!is_caller) return;
    statistics.caller_time += Clock::now() - task_start;
    ++statistics.caller_task_count;
  };
  using TimedTask = decltype(timed_task);
  context.executor->run(
      thread_count,
      [](void* user_data, int index) { (*static_cast<TimedTask*>(user_data))(index); },
      &timed_task);

  ParallelCallTiming timing{.start = start,
                            .end = Clock::now(),
                            .wait_time = statistics.max_wait_time,
                            .workers_participated = statistics.caller_task_count < thread_count};
  if (const auto executor_time = timing.end - start - statistics.caller_time;
      executor_time > kLongWaitThreshold)
    timing.wait_time += executor_time;
  if (measures_cpu_time) {
    const auto cpu_time = kCpuTimeResolution - statistics.negated_min_cpu_time.load();
    timing.descheduled_time = std::max(Clock::duration{}, timing.end - start - cpu_time);
  }
  context.contention_monitor.record_call(timing);
}

}  // namespace

TaskState* allocate_task_states(Arena& arena, Index max_task_count) {
  TaskState* const task_states = arena.allocate<TaskState>(max_task_count);
  std::uninitialized_default_construct_n(task_states, max_task_count);
  return task_states;
}

void run_threads(Context::Impl& context, int thread_count, Index max_task_count,
                 void (*body)(void*, Thread&), void* data) {
  Thread::SharedState shared{.interrupt = context.interrupt,
                             .thread_count = thread_count,
                             .caller_float_mode = get_float_mode()};
  const auto start = thread_count > 1 ? Clock::now() : Clock::time_point{};
  const bool measures_barrier =
      thread_count > 1 && context.contention_monitor.should_measure_barrier(start);
  const auto task = [&shared, &context, body, data, measures_barrier](int index, bool is_caller) {
    // Set inside the task: the executor's threads may be shared with other libraries, and newly
    // created threads would inherit the mode permanently.
    const ScopedFloatMode mode(kKernelFloatMode);
    Thread thread(shared, index, is_caller);
    body(data, thread);
    if (measures_barrier) measure_barrier(thread, context.contention_monitor);
    return thread.long_wait_time();
  };
  if (thread_count == 1) {
    task(0, /*is_caller=*/true);
  } else {
    shared.task_states =
        allocate_task_states(context.scratch, max_index(thread_count, max_task_count));
    run_and_record_timing(context, thread_count, start, task);
  }
  if (shared.interrupted) throw Interrupted{};
}

}  // namespace fastlstm

// Parallel regions and loops on a context's executor.
#pragma once

#include <algorithm>

#include "runtime/context.h"
#include "threads/team.h"

namespace fastlstm {

// Allocates the task states of a team whose phases have at most `max_task_count` tasks.
TaskState* allocate_task_states(Arena& arena, Index max_task_count);

void run_threads(Context::Impl& context, int thread_count, Index max_task_count,
                 void (*body)(void*, Thread&), void* data);

// Runs body(thread) on `thread_count` threads, in kKernelFloatMode. `body` must not throw or
// allocate. If the interrupt check returned true, throws Interrupted after all threads have
// returned.
template <class Body>
void run_threads(Context::Impl& context, int thread_count, Index max_task_count, Body body) {
  const auto trampoline = [](void* data, Thread& thread) { (*static_cast<Body*>(data))(thread); };
  run_threads(context, thread_count, max_task_count, trampoline, &body);
}

// Runs body(task_index) for each index in [0, task_count), on up to `task_count` threads.
template <class Body>
void run_tasks(Context::Impl& context, int task_count, Body body) {
  run_threads(context, task_count, task_count,
              [&](Thread& thread) { thread.parallel_for(task_count, body); });
}

// Returns the thread count for work whose estimated single-threaded run time is `nanoseconds`.
inline int choose_thread_count(Context::Impl& context, double nanoseconds) {
  constexpr double kMinParallelNanoseconds = 2000;
  if (nanoseconds < kMinParallelNanoseconds && !context.thread_costs_override) return 1;
  const ThreadCosts costs = context.get_thread_costs();
  context.contention_monitor.record_call_end();  // counts toward the idle time of the next call
  int thread_count = costs.threads;
  while (thread_count > 1 &&
         thread_count * costs.estimate_start_nanoseconds(thread_count) > nanoseconds)
    --thread_count;
  return thread_count;
}

// Partitions [0, count) into one range per thread, and calls body(range, thread) for each.
template <class Body>
void parallel_for_range(Context::Impl& context, Index count, double nanoseconds, Body body) {
  if (count == 0) return;
  const int thread_count = int(min_index(count, choose_thread_count(context, nanoseconds)));
  run_threads(context, thread_count, thread_count, [&](Thread& thread) {
    thread.parallel_for(thread_count, [&](Index task_index) {
      body(partition_range({0, count}, task_index, thread_count), thread);
    });
  });
}

}  // namespace fastlstm

// Work sharing between the threads of one call, any of which may start late, stall or never start.
//
// Work is a sequence of phases, each a set of independent tasks. Any thread may claim a task, and a
// phase ends when all its tasks are done. So a thread waits only for tasks that are in progress,
// and a single thread can complete the call.
#pragma once

#include <atomic>
#include <cstdint>

#include "threads/interrupt_check.h"

namespace fastlstm {

// Padded to two cache lines, because the adjacent-line prefetcher fetches them in pairs.
struct alignas(kCacheLineBytes) PaddedCounter {
  std::atomic<std::uint64_t> value{0};
  char padding[2 * kCacheLineBytes - sizeof(value)];
};

// The last phase in which a task was claimed, and the last in which it was completed. Waiting
// threads read only done_phase, so claimed_phase stays in the owner's cache.
struct TaskState {
  PaddedCounter claimed_phase;
  PaddedCounter done_phase;
};

// Task `index` of the `count` tasks of a phase.
struct TeamTask {
  Index index = 0;
  Index count = 1;

  Range partition(Range range) const { return partition_range(range, index, count); }
};

class Thread;

// One member's handle to a team of threads. All members must run the same phases in the same order.
class Team {
 public:
  Team() = default;  // a single-threaded team
  Team(Thread& thread, TaskState* task_states, int member_index, int size,
       std::uint64_t first_phase = 0)
      : thread_(&thread),
        task_states_(task_states),
        member_index_(member_index),
        size_(size),
        phase_(first_phase) {}

  int size() const { return size_; }
  std::uint64_t phase() const { return phase_; }

  // Runs body(task) once for each of `task_count` tasks, on any member, and waits for all of them.
  // Returns early if the call is interrupted.
  template <class Body>
  void parallel_for(Index task_count, Body body) {
    if (size_ > 1) start_phase(task_count);
    for (Index n = 0, index; (index = size_ > 1        ? claim_next_task()
                                      : n < task_count ? n
                                                       : -1) >= 0;
         ++n) {
      body(TeamTask{index, task_count});
    }
  }
  // Runs one task per member.
  template <class Body>
  void parallel_for(Body body) {
    parallel_for(size_, body);
  }

  // Runs a phase in which each task is executed by a subteam. All members of the subteam run
  // `owned_task`, and no other thread steals it once one of them has claimed it.
  template <class Body>
  void parallel_for_teams(Index task_count, Index owned_task, Body body) {
    start_phase(task_count, {owned_task, owned_task + 1});
    if (claim_attempts_ < task_count && (try_claim_task(owned_task) || !is_task_done(owned_task)))
      body(owned_task);
    for (Index index; (index = claim_next_task()) >= 0;) body(index);
  }

 private:
  void start_phase(Index task_count);
  void start_phase(Index task_count, Range owned_tasks);
  // Marks the current task as done. Returns the next task's index, or -1 when the phase is
  // complete.
  Index claim_next_task();
  bool try_claim_task(Index task_index);
  bool is_task_done(Index task_index);
  bool are_all_tasks_done();

  Thread* thread_ = nullptr;
  TaskState* task_states_ = nullptr;
  int member_index_ = 0;
  int size_ = 1;
  std::uint64_t phase_ = 0;
  std::uint64_t latest_phase_ = 0;  // the highest phase observed in another member
  bool stole_last_task_ = false;    // true if this member stole a task in the previous phase

  // State of the current phase
  Index task_count_ = 0;
  Range owned_tasks_ = {};
  Index claim_attempts_ = 0;  // the number of tasks that this member has tried to claim
  Index current_task_ = -1;   // -1 if none
  Index finished_count_ = 0;  // tasks [0, finished_count_) are known to be done
};

class Thread {
 public:
  // The state that all threads of one call share.
  struct alignas(2 * kCacheLineBytes) SharedState {
    InterruptCheck& interrupt;
    int thread_count;
    TaskState* task_states = nullptr;
    std::uint64_t caller_float_mode = 0;
    std::atomic<bool> interrupted{false};
  };

  Thread(SharedState& shared, int index, bool is_caller);
  Thread(const Thread&) = delete;

  // In [0, thread_count), and unique within the call.
  int index() const { return index_; }
  Team& get_global_team() { return global_team_; }

  // Runs body(task_index) for each index in [0, task_count), as one phase of the global team.
  template <class Body>
  void parallel_for(Index task_count, Body body) {
    global_team_.parallel_for(task_count, [&](TeamTask task) {
      if (!is_interrupted()) body(task.index);
    });
  }

  // Accounts for `multiply_adds` of upcoming work, and returns true if the call is interrupted.
  bool should_stop(Index multiply_adds) {
    if (is_caller_ && shared_.interrupt.add_work_and_check_due(multiply_adds)) check_interrupt();
    return is_interrupted();
  }
  bool is_interrupted() const { return shared_.interrupted.load(std::memory_order_relaxed); }

  // Spins, then yields, until predicate() is true or the call is interrupted.
  template <class Predicate>
  void wait_until(Predicate predicate);
  // The total duration of this thread's waits that exceeded kLongWaitThreshold.
  Clock::duration long_wait_time() const { return long_wait_time_; }

 private:
  void check_interrupt();

  SharedState& shared_;
  int index_;
  bool is_caller_;
  Team global_team_;
  Clock::duration long_wait_time_{};
};

}  // namespace fastlstm

#include "threads/team.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "platform/cpu.h"

namespace fastlstm {
namespace {

// Several microseconds: longer than a barrier, and shorter than a thread wake-up.
constexpr int kSpinCount = 400;

bool spin_until(auto predicate) {
  for (int spins = 0; spins < kSpinCount; ++spins) {
    if (predicate()) return true;
    cpu_relax();
  }
  return false;
}

}  // namespace

template <class Predicate>
void Thread::wait_until(Predicate predicate) {
  if (spin_until(predicate)) return;
  const auto start = Clock::now();
  while (!spin_until(predicate)) {
    if (is_caller_) check_interrupt();
    if (is_interrupted()) return;
    // The awaited thread may need this core. Yield only after kLongWaitThreshold, because another
    // process could then hold the core for milliseconds.
    if (Clock::now() - start > kLongWaitThreshold) std::this_thread::yield();
  }
  if (const auto wait_time = Clock::now() - start; wait_time > kLongWaitThreshold)
    long_wait_time_ += wait_time;
}

// Each member owns the same task indices in every phase, for cache locality.
void Team::start_phase(Index task_count) {
  if (task_count == size_) return start_phase(task_count, {member_index_, member_index_ + 1});
  start_phase(task_count, {ceil_div(task_count * member_index_, size_),
                           ceil_div(task_count * (member_index_ + 1), size_)});
}

void Team::start_phase(Index task_count, Range owned_tasks) {
  task_count_ = task_count;
  owned_tasks_ = owned_tasks;
  // A member that lags behind skips the completed phases.
  claim_attempts_ = finished_count_ = ++phase_ < latest_phase_ ? task_count : 0;
}

bool Team::try_claim_task(Index task_index) {
  std::atomic<std::uint64_t>& claimed_phase = task_states_[task_index].claimed_phase.value;
  // For an owned task, assume phase_ - 1: a load before the CAS would first fetch the line as
  // shared.
  const bool is_owned = owned_tasks_.begin <= task_index && task_index < owned_tasks_.end;
  std::uint64_t observed = is_owned ? phase_ - 1 : claimed_phase.load(std::memory_order_relaxed);
  do {
    if (observed >= phase_) return false;
  } while (!claimed_phase.compare_exchange_weak(observed, phase_, std::memory_order_relaxed));
  current_task_ = task_index;
  return true;
}

bool Team::is_task_done(Index task_index) {
  const std::uint64_t observed =
      task_states_[task_index].done_phase.value.load(std::memory_order_acquire);
  latest_phase_ = std::max(latest_phase_, observed);
  return observed >= phase_;
}

bool Team::are_all_tasks_done() {
  while (finished_count_ < task_count_ && is_task_done(finished_count_)) ++finished_count_;
  return finished_count_ == task_count_;
}

Index Team::claim_next_task() {
  if (current_task_ >= 0) {
    task_states_[std::exchange(current_task_, -1)].done_phase.value.store(
        phase_, std::memory_order_release);
  }
  const Index owned_count = fastlstm::size(owned_tasks_);
  while (claim_attempts_ < task_count_ && !thread_->is_interrupted()) {
    // Reading claimed_phase takes its cache line out of the owner's exclusive state. With at most
    // one task per member, stealing is rarely needed, so spin first.
    if (claim_attempts_ == owned_count && !std::exchange(stole_last_task_, false) &&
        task_count_ <= size_ && spin_until([&] { return are_all_tasks_done(); })) {
      return -1;
    }
    // Owned tasks in ascending order, then the other members' tasks in descending order.
    const Index attempt = claim_attempts_++;
    const Index task_index = attempt < owned_count
                                 ? owned_tasks_.begin + attempt
                                 : (owned_tasks_.end - 1 - attempt + task_count_) % task_count_;
    if (!try_claim_task(task_index)) continue;
    stole_last_task_ |= attempt >= owned_count && task_count_ <= size_;
    return task_index;
  }
  thread_->wait_until([&] { return are_all_tasks_done(); });
  return -1;
}

Thread::Thread(SharedState& shared, int index, bool is_caller)
    : shared_(shared),
      index_(index),
      is_caller_(is_caller),
      global_team_(*this, shared.task_states, index, shared.thread_count) {}

void Thread::check_interrupt() {
  if (!is_interrupted() && shared_.interrupt.poll_callback(shared_.caller_float_mode)) {
    shared_.interrupted = true;
  }
}

}  // namespace fastlstm

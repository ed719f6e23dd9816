// Estimates the current cost of using threads, and backs off under CPU contention.
//
// The costs vary at run time: idle threads sleep, other processes occupy cores, and a hypervisor
// migrates vCPUs between dies, which makes a barrier five times slower. The estimates affect only
// how work is partitioned, never the results.
#pragma once

#include <chrono>
#include <optional>

#include "fastlstm/engine.h"
#include "range.h"

namespace fastlstm {

using Clock = std::chrono::steady_clock;
using Nanoseconds = std::chrono::duration<double, std::nano>;

// Longer than a thread wake-up, and much shorter than a scheduler time slice.
constexpr Clock::duration kLongWaitThreshold = std::chrono::microseconds(200);

// How long an idle worker of our thread pool spins before it sleeps.
constexpr Clock::duration kSpinTime = std::chrono::milliseconds(1);

struct ThreadCosts : Offer {
  double start_nanoseconds = 0;
  double nanoseconds_per_woken_thread = 0;
  double barrier_nanoseconds = 0;
  bool is_contended = false;  // if true, `threads` is 1

  double estimate_start_nanoseconds(int thread_count) const {
    return thread_count > 1 ? start_nanoseconds + nanoseconds_per_woken_thread *
                                                      double(max_index(thread_count, fewest_woken))
                            : 0;
  }
};

struct ParallelCallTiming {
  Clock::time_point start;
  Clock::time_point end;
  Clock::duration wait_time = {};    // the maximum Thread::long_wait_time() of any thread
  bool workers_participated = true;  // true if any task ran outside the calling thread
  // Wall time minus the minimum CPU time of any thread, if measured.
  std::optional<Clock::duration> descheduled_time = {};
};

// Holds the latest timing measurements of one context.
class ContentionMonitor {
 public:
  // Called for each call that is large enough to use threads. Such a call must also report its end,
  // through record_call or record_call_end.
  ThreadCosts estimate_costs(Offer offer, Clock::time_point now = Clock::now()) const;
  void record_call_end(Clock::time_point now = Clock::now());

  bool should_measure_barrier(Clock::time_point now) const;
  void record_barrier_latency(double nanoseconds);

  // Returns true if a call should measure how long its threads are descheduled.
  bool should_measure_cpu_time(Clock::time_point now) const {
    return now < cpu_time_measurement_deadline_;
  }
  // Updates the stall budget. If it becomes negative, calls are single-threaded until
  // backoff_deadline_.
  void record_call(const ParallelCallTiming& timing);

 private:
  // The stall time that is tolerated before threads have saved any time. A virtual machine can take
  // several milliseconds to wake an idle core.
  static constexpr Clock::duration kInitialStallBudget = std::chrono::milliseconds(5);

  Clock::time_point last_call_end_;
  Clock::time_point last_barrier_measurement_;
  double barrier_nanoseconds_ = 0;

  Clock::time_point cpu_time_measurement_deadline_;
  Clock::time_point backoff_deadline_;
  // Recent time saved by threads, minus stall time.
  Clock::duration stall_budget_ = kInitialStallBudget;
  Clock::duration last_backoff_ = {};
};

}  // namespace fastlstm

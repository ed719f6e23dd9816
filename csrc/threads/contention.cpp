#include "threads/contention.h"

#include <algorithm>

namespace fastlstm {
namespace {

using namespace std::chrono_literals;

constexpr double kWakeNanoseconds = 30'000;
constexpr double kWakeNanosecondsPerThread = 5'000;
// Woken threads spin after the call, OpenMP's for several milliseconds. To account for that CPU
// time, starting threads is charged kSpinCostFraction of min(idle_time, kMaxSpinTime).
constexpr double kSpinCostFraction = 1. / 16;
constexpr Clock::duration kMaxSpinTime = 4ms;

constexpr auto kMeasurementLifetime = 20ms;
// The optimistic default without a recent measurement, so that threads run and measure the barrier.
constexpr double kMinBarrierNanoseconds = 50;
// Starting threads that are awake costs kStartNanoseconds, plus kBarriersPerStart barriers and one
// barrier per thread. That includes their first cache misses on the caller's data.
constexpr double kStartNanoseconds = 900;
constexpr double kBarriersPerStart = 8;

// Large enough to absorb the occasional stall on an uncontended machine.
constexpr Clock::duration kMaxStallBudget = 20ms;
constexpr Clock::duration kMaxBackoff = 800ms;
constexpr int kBackoffFactor = 4;
constexpr int kBudgetRefillDivisor = 8;

}  // namespace

ThreadCosts ContentionMonitor::estimate_costs(Offer offer, Clock::time_point now) const {
  if (now < backoff_deadline_) return {{}, 0, 0, 0, /*is_contended=*/true};
  const bool has_recent_measurement = now - last_barrier_measurement_ < kMeasurementLifetime;
  const double barrier_nanoseconds =
      has_recent_measurement ? barrier_nanoseconds_ : kMinBarrierNanoseconds;
  // Back-to-back calls amortize the wake-up cost, so it is charged only if idle_time >= kSpinTime.
  const auto idle_time = now - last_call_end_;
  const double start_nanoseconds = kStartNanoseconds + kBarriersPerStart * barrier_nanoseconds;
  if (idle_time < kSpinTime)
    return {offer, start_nanoseconds, barrier_nanoseconds, barrier_nanoseconds};
  const double spin_nanoseconds =
      kSpinCostFraction * Nanoseconds(std::min(idle_time, kMaxSpinTime)).count();
  return {offer, start_nanoseconds + kWakeNanoseconds + spin_nanoseconds, kWakeNanosecondsPerThread,
          barrier_nanoseconds};
}

// During backoff, add 1/kBudgetRefillDivisor of the single-threaded run time to the stall budget,
// up to kInitialStallBudget. At most kSpinTime since the last call counts as run time, because a
// longer interval may have been idle.
void ContentionMonitor::record_call_end(Clock::time_point now) {
  if (now < backoff_deadline_) {
    const Clock::duration run_time = std::min(now - last_call_end_, kSpinTime);
    stall_budget_ = std::min(kInitialStallBudget, stall_budget_ + run_time / kBudgetRefillDivisor);
  }
  last_call_end_ = now;
}

bool ContentionMonitor::should_measure_barrier(Clock::time_point now) const {
  return now - last_barrier_measurement_ > kMeasurementLifetime / 2;
}

void ContentionMonitor::record_barrier_latency(double nanoseconds) {
  barrier_nanoseconds_ = nanoseconds;
  last_barrier_measurement_ = Clock::now();
}

// Stall time is time spent waiting for a descheduled thread; load imbalance does not count. If no
// worker participated, the whole call counts, because workers may be spinning on the caller's core.
void ContentionMonitor::record_call(const ParallelCallTiming& timing) {
  record_call_end(timing.end);
  if (timing.wait_time > 0ms) cpu_time_measurement_deadline_ = timing.end + 2 * kMaxBackoff;
  const Clock::duration duration = timing.end - timing.start;
  const Clock::duration stall_time =
      timing.workers_participated
          ? std::min(timing.wait_time, timing.descheduled_time.value_or(0ms))
          : duration;
  // Assume conservatively that threads save 1/4 of the time in which they run.
  stall_budget_ = std::min(
      kMaxStallBudget,
      stall_budget_ + (duration - std::max(timing.wait_time, stall_time)) / 4 - stall_time);
  if (stall_budget_ == kMaxStallBudget) last_backoff_ = {};
  if (stall_budget_ >= 0ms) return;
  last_backoff_ =
      std::min(kMaxBackoff, kBackoffFactor * std::max({last_backoff_, stall_time, kSpinTime}));
  backoff_deadline_ = timing.end + last_backoff_;
  stall_budget_ = kSpinTime;
}

}  // namespace fastlstm

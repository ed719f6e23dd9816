// The backoff of ContentionMonitor, with a simulated clock.
#include "problem.h"
#include "threads/contention.h"

namespace {

using namespace std::chrono_literals;
using Duration = Clock::duration;

// Simulates back-to-back calls of equal duration. A parallel call takes call_time / 2 + wait_time.
struct Simulation {
  ContentionMonitor contention_monitor;
  Clock::time_point now = Clock::time_point(1h);

  bool offers_threads() const {
    return contention_monitor.estimate_costs({.threads = 8}, now).threads == 8;
  }

  // Returns the mean duration of a call, relative to the single-threaded duration.
  double run_calls(Duration total_time, Duration call_time, Duration wait_time,
                   Duration descheduled_time, bool workers_participated = true) {
    const auto start = now;
    int call_count = 0;
    for (; now - start < total_time; ++call_count) {
      if (!offers_threads()) {
        contention_monitor.record_call_end(now += call_time);
        continue;
      }
      ParallelCallTiming timing{.start = now,
                                .end = now + call_time / 2 + wait_time,
                                .wait_time = wait_time,
                                .workers_participated = workers_participated};
      if (contention_monitor.should_measure_cpu_time(now))
        timing.descheduled_time = descheduled_time;
      contention_monitor.record_call(timing);
      now = timing.end;
    }
    return Nanoseconds(now - start) / Nanoseconds(call_count * call_time);
  }
};

void test_backoff_bounds_stall_overhead_and_ends_within_one_second(Duration call_time,
                                                                   Duration stall_time) {
  Simulation simulation;
  CHECK(simulation.run_calls(5s, call_time, stall_time, stall_time) < 1.1);
  simulation.run_calls(1s, call_time, 0ms, 0ms);
  CHECK(simulation.run_calls(1s, call_time, 0ms, 0ms) == 0.5);
}

void test_backoff_starts_if_no_worker_participates() {
  Simulation simulation;
  CHECK(simulation.run_calls(5s, 20us, 0ms, 0ms, /*workers_participated=*/false) > 0.99);
}

void test_load_imbalance_does_not_start_backoff() {
  Simulation simulation;
  CHECK(simulation.run_calls(5s, 40ms, 15ms, 0ms) == 35. / 40);
}

void test_single_stall_does_not_start_backoff() {
  Simulation simulation;
  simulation.run_calls(1s, 1ms, 0ms, 0ms);
  simulation.run_calls(6ms, 1ms, 5ms, 5ms);
  CHECK(simulation.offers_threads());
}

// The first call after a backoff wakes the threads again. That latency must not extend the backoff
// indefinitely.
void test_backoff_ends_despite_slow_wake_up() {
  Simulation simulation;
  simulation.run_calls(5s, 200us, 12ms, 12ms);
  while (!simulation.offers_threads())
    simulation.contention_monitor.record_call_end(simulation.now += 200us);
  simulation.run_calls(1ms, 200us, 3ms, 3ms);
  CHECK(simulation.run_calls(1s, 200us, 0ms, 0ms) < 0.6);
}

void test_start_cost_depends_on_woken_thread_count() {
  const ContentionMonitor contention_monitor;
  const auto estimate_start = [&](Offer offer) {
    return contention_monitor.estimate_costs(offer).estimate_start_nanoseconds(2);
  };
  CHECK(estimate_start({.threads = 64}) == estimate_start({.threads = 2}));
  CHECK(estimate_start({.threads = 2, .fewest_woken = 64}) > estimate_start({.threads = 2}));
}

}  // namespace

int main() {
  for (const Duration call_time : {Duration(20us), Duration(1ms), Duration(10ms)}) {
    for (const Duration stall_time : {12ms, 24ms})
      test_backoff_bounds_stall_overhead_and_ends_within_one_second(call_time, stall_time);
  }
  test_backoff_starts_if_no_worker_participates();
  test_load_imbalance_does_not_start_backoff();
  test_single_stall_does_not_start_backoff();
  test_backoff_ends_despite_slow_wake_up();
  test_start_cost_depends_on_woken_thread_count();
}

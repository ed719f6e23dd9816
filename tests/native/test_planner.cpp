// make_plan, for up to kMaxThreads threads.
#include <algorithm>
#include <cmath>

#include "problem.h"
#include "sequence/batch_layout.h"
#include "sequence/planner.h"

namespace {

constexpr int kMaxThreads = 128;
std::mt19937 generator;

Index generate_integer(Index low, Index high) {
  return std::uniform_int_distribution<Index>(low, high)(generator);
}
// Log-uniform in [1, e^8).
Index generate_size() { return Index(std::exp(std::uniform_real_distribution<>(0, 8)(generator))); }

Workload make_lstm_workload(Index batch_size, Index steps, Index hidden_size,
                            bool is_backward = false) {
  return {.batch_size = batch_size,
          .max_length = steps,
          .token_count = batch_size * steps,
          .hidden_size = hidden_size,
          .gate_scratch_size = 5 * hidden_size,
          .segment_steps = kCheckpointInterval,
          .input_weight_count = 4 * hidden_size * hidden_size,
          .recurrent_weight_count = 4 * hidden_size * hidden_size,
          .element_bytes = 4,
          .lanes = 16,
          .is_backward = is_backward};
}

Workload generate_workload(bool is_backward) {
  Workload workload =
      make_lstm_workload(generate_size(), generate_size(), generate_size(), is_backward);
  workload.direction_count = generate_integer(1, 2);
  workload.layer_count = generate_integer(1, 5);
  return workload;
}

ExecutionPlan make_test_plan(const Workload& workload, int thread_count,
                             double start_nanoseconds = 2000, double barrier_nanoseconds = 60) {
  return make_plan(
      workload,
      {{{.threads = thread_count}, start_nanoseconds, barrier_nanoseconds, barrier_nanoseconds},
       1 << 20});
}

void test_plan_respects_thread_limit_and_has_no_idle_team(const Workload& workload) {
  for (int thread_count = 1; thread_count <= kMaxThreads; ++thread_count) {
    const ExecutionPlan plan = make_test_plan(workload, thread_count);
    CHECK(1 <= plan.thread_count() && plan.thread_count() <= thread_count);
    const Index job_count = plan.pipeline_block_steps ? workload.layer_count
                                                      : plan.shard_count * workload.direction_count;
    CHECK(plan.team_count <= job_count);
    CHECK(plan.pipelines_input_gemm ||
          plan.team_size <= (plan.team_splits_batch ? plan.batch_block_size
                                                    : ceil_div(workload.hidden_size, 16)));
    CHECK(1 <= plan.shard_count && plan.shard_count <= workload.batch_size);
    CHECK(1 <= plan.batch_block_size &&
          min_index(workload.token_count, (workload.is_backward ? workload.segment_steps : 1) *
                                              plan.batch_block_size) <= plan.chunk_tokens);
  }
}

void test_gradient_summation_order_is_independent_of_resources(const Workload& workload) {
  const ExecutionPlan serial_plan = make_test_plan(workload, 1);
  for (int thread_count = 2; thread_count <= kMaxThreads; ++thread_count) {
    const ExecutionPlan plan =
        make_test_plan(workload, thread_count, 100 * thread_count, thread_count);
    CHECK(plan.shard_count == serial_plan.shard_count &&
          plan.batch_block_size == serial_plan.batch_block_size &&
          plan.chunk_tokens == serial_plan.chunk_tokens);
  }
}

void test_unit_partition_is_complete_and_balanced(Index units, Index element_bytes,
                                                  int thread_count) {
  Index covered = 0;
  for (int member = 0; member < thread_count; ++member) {
    const Range range = partition_units(units, element_bytes, member, thread_count);
    CHECK(size(range) == 0 || range.begin == covered);
    CHECK(size(range) <= units / thread_count + kCacheLineBytes / element_bytes);
    covered += size(range);
  }
  CHECK(covered == units);
}

void test_shard_partition_is_complete_and_balanced_by_tokens(Index batch_size, Index shard_count) {
  std::vector<std::int64_t> lengths(batch_size);
  for (std::int64_t& length : lengths) length = generate_integer(0, 50);
  Arena arena(nullptr);
  const BatchLayout batch_layout({.steps = 50, .rows = batch_size, .lengths = lengths.data()},
                                 arena);
  std::vector<int> visit_counts(batch_size);
  for (Index shard = 0; shard < shard_count; ++shard) {
    const Range sorted_range = batch_layout.get_shard_range(shard, shard_count);
    Index tokens = 0;
    for (Index sorted_index = sorted_range.begin; sorted_index < sorted_range.end; ++sorted_index) {
      ++visit_counts[batch_layout.to_batch_index(sorted_index)];
      tokens += lengths[batch_layout.to_batch_index(sorted_index)];
    }
    CHECK(tokens <= batch_layout.token_count() / shard_count + 51);
  }
  for (Index batch_index = 0; batch_index < batch_size; ++batch_index)
    CHECK(visit_counts[batch_index] == (lengths[batch_index] > 0));
}

void test_thread_count_scales_with_workload(int thread_count) {
  CHECK(make_test_plan(make_lstm_workload(2, 3, 32), thread_count).thread_count() == 1);
  CHECK(make_test_plan(make_lstm_workload(2, 3, 32, /*is_backward=*/true), thread_count)
            .thread_count() == 1);
  for (const Workload& workload :
       {make_lstm_workload(1024, 200, 128), make_lstm_workload(64, 200, 1024),
        make_lstm_workload(1, 200, 4096)}) {
    CHECK(3 * make_test_plan(workload, thread_count).thread_count() > 2 * thread_count);
  }
}

// Returns the total work divided by the work of the most loaded thread.
double compute_effective_parallelism(const Workload& workload, const ExecutionPlan& plan) {
  const Index job_count = plan.shard_count * workload.direction_count;
  const Index shard_size = ceil_div(workload.batch_size, plan.shard_count);
  const Index batch_block_count = ceil_div(shard_size, plan.batch_block_size);
  const Index line_count = ceil_div(workload.hidden_size, 16);
  const double sequences_per_thread =
      plan.team_splits_batch
          ? double(batch_block_count *
                   ceil_div(ceil_div(shard_size, batch_block_count), plan.team_size))
          : double(shard_size * ceil_div(line_count, plan.team_size)) / double(line_count);
  return double(workload.batch_size * workload.direction_count) /
         (sequences_per_thread * double(ceil_div(job_count, plan.team_count)));
}

// A sequence cannot be split, and a thread with one or two is bound by weight loads. So with fewer
// than three sequences per thread, the plan only has to reach 60% of the maximum parallelism.
void test_training_utilizes_three_quarters_of_threads(Workload workload, int thread_count) {
  const double max_parallelism =
      double(workload.batch_size) / double(ceil_div(workload.batch_size, thread_count));
  const double min_parallelism =
      workload.batch_size >= 3 * thread_count ? 0.75 * thread_count : 0.6 * max_parallelism;
  for (const bool is_backward : {false, true}) {
    workload.is_backward = is_backward;
    CHECK(compute_effective_parallelism(workload, make_test_plan(workload, thread_count)) >=
          min_parallelism);
  }
}

// Two performance cores and eight efficiency cores.
void test_efficiency_cores_get_only_independent_jobs() {
  const auto make_hybrid_plan = [](const Workload& workload) {
    return make_plan(workload, {{{.threads = 10, .slow_threads = 8}, 2000, 60, 60}, 1 << 20});
  };
  for (int trial = 0; trial < 300; ++trial) {
    const Workload workload = generate_workload(trial % 2);
    const ExecutionPlan plan = make_hybrid_plan(workload);
    const bool are_jobs_claimed = plan.team_size == 1 && !plan.pipeline_block_steps;
    CHECK(plan.thread_count() <= 2 ||
          (are_jobs_claimed && plan.shard_count * workload.direction_count >= 6));
  }
  CHECK(make_hybrid_plan(make_lstm_workload(1, 200, 1024)).thread_count() == 2);
  CHECK(make_hybrid_plan(make_lstm_workload(512, 200, 128)).shard_count >= 20);
  CHECK(make_hybrid_plan(make_lstm_workload(512, 200, 128, /*is_backward=*/true)).thread_count() ==
        10);
}

void test_small_workload_uses_few_threads_of_large_pool() {
  CHECK(make_test_plan(make_lstm_workload(64, 2, 16), 64).thread_count() < 16);
}

// Threads would save less time than they then spend spinning.
void test_infrequent_steps_are_single_threaded() {
  using namespace std::chrono_literals;
  Workload step = make_lstm_workload(1, 1, 512);
  step.layer_count = 2;
  ContentionMonitor contention_monitor;
  const auto now = Clock::now();
  contention_monitor.record_call_end(now);
  const auto count_threads_after = [&](Clock::duration idle_time) {
    return make_plan(step,
                     {contention_monitor.estimate_costs({.threads = 2}, now + idle_time), 1 << 20})
        .thread_count();
  };
  CHECK(count_threads_after(8ms) == 1 && count_threads_after(10us) == 2);
}

void test_plan_avoids_slow_barriers_and_wake_ups() {
  const auto splits_units = [](const ExecutionPlan& plan) {
    return plan.team_size == 2 && !plan.pipelines_input_gemm;
  };
  CHECK(splits_units(make_test_plan(make_lstm_workload(1, 100, 96), 2)));
  CHECK(!splits_units(make_test_plan(make_lstm_workload(1, 100, 96), 2, 2000, 300)));
  CHECK(make_test_plan(make_lstm_workload(1, 10, 96), 2, 40'000, 60).thread_count() == 1);
}

}  // namespace

int main() {
  for (int trial = 0; trial < 300; ++trial) {
    test_plan_respects_thread_limit_and_has_no_idle_team(generate_workload(trial % 2));
    test_gradient_summation_order_is_independent_of_resources(generate_workload(true));
    test_unit_partition_is_complete_and_balanced(generate_size(), 4 * generate_integer(1, 2),
                                                 int(generate_integer(1, kMaxThreads)));
    test_shard_partition_is_complete_and_balanced_by_tokens(generate_integer(0, 400),
                                                            generate_integer(1, kMaxThreads));
  }
  for (int thread_count = 1; thread_count <= kMaxThreads; ++thread_count)
    test_thread_count_scales_with_workload(thread_count);
  for (int thread_count = 4; thread_count <= 64; ++thread_count) {
    for (const Index batch_size : {2, 8, 20, 32, 50, 64, 100, 256, 1000}) {
      for (const Index hidden_size : {32, 128, 256, 650})
        test_training_utilizes_three_quarters_of_threads(
            make_lstm_workload(batch_size, 200, hidden_size), thread_count);
    }
  }
  test_efficiency_cores_get_only_independent_jobs();
  test_small_workload_uses_few_threads_of_large_pool();
  test_infrequent_steps_are_single_threaded();
  test_plan_avoids_slow_barriers_and_wake_ups();
}

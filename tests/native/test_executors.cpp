// Every kind of plan terminates with bitwise identical results, however the executor schedules its
// tasks.
#include <atomic>
#include <thread>

#include "problem.h"
#include "runtime/context.h"
#include "threads/thread_pool.h"

namespace {

// Runs the tasks in reverse order on os_thread_count threads. With one thread, they run
// sequentially.
class ReverseOrderExecutor : public Executor {
 public:
  ReverseOrderExecutor(int os_thread_count, bool caller_participates)
      : os_thread_count_(os_thread_count), caller_participates_(caller_participates) {}

  Offer offer() override { return {.threads = 4}; }
  void run(int count, Task task, void* data) override {
    std::atomic<int> remaining{count};
    const auto run_remaining_tasks = [&] {
      for (int index; (index = --remaining) >= 0;) task(data, index);
    };
    std::vector<std::thread> workers;
    for (int i = caller_participates_; i < os_thread_count_; ++i)
      workers.emplace_back(run_remaining_tasks);
    if (caller_participates_) run_remaining_tasks();
    for (std::thread& thread : workers) thread.join();
  }

 private:
  int os_thread_count_;
  bool caller_participates_;
};

// The default thread pool, with a delay of up to 600 us before each task.
class DelayedExecutor : public Executor {
 public:
  Offer offer() override { return {.threads = 4}; }
  void run(int count, Task task, void* data) override {
    auto delayed_task = [=, seed = ++call_count_](int index) {
      std::this_thread::sleep_for(std::chrono::microseconds((seed + index) % 3 * 300));
      task(data, index);
    };
    using DelayedTask = decltype(delayed_task);
    run_on_thread_pool(
        count, [](void* closure, int index) { (*static_cast<DelayedTask*>(closure))(index); },
        &delayed_task);
  }

 private:
  std::atomic<int> call_count_{0};
};

struct TestCase {
  Config config;
  Index steps;
  Index rows;
  int threads;
  bool (*is_expected_plan)(const ExecutionPlan&);
  bool checks_backward_plan = false;
};

const TestCase kTestCases[] = {
    {{.input_size = 9, .hidden_size = 20, .num_layers = 2},
     12,
     100,
     4,
     [](const ExecutionPlan& plan) { return plan.shard_count == 4; }},
    {{.input_size = 9, .hidden_size = 300, .layer_norm = true},
     5,
     1,
     4,
     [](const ExecutionPlan& plan) { return plan.team_size == 4; }},
    // 32 hidden units are two cache lines, which limits team_size to 2 on any CPU.
    {{.input_size = 9, .hidden_size = 32, .bidirectional = true},
     5,
     1,
     4,
     [](const ExecutionPlan& plan) { return plan.team_count == 2 && plan.team_size == 2; }},
    {{.input_size = 12, .hidden_size = 12, .num_layers = 8},
     300,
     1,
     4,
     [](const ExecutionPlan& plan) { return plan.pipeline_block_steps > 0; }},
    {{.input_size = 16, .hidden_size = 16},
     500,
     1,
     2,
     [](const ExecutionPlan& plan) { return plan.pipelines_input_gemm; }},
    {{.input_size = 40, .hidden_size = 48, .precision = Precision::kInt16},
     23,
     40,
     4,
     [](const ExecutionPlan& plan) { return plan.team_count == 2 && plan.team_splits_batch; },
     /*checks_backward_plan=*/true},
    {{.input_size = 70, .hidden_size = 64, .precision = Precision::kInt8},
     23,
     40,
     4,
     [](const ExecutionPlan& plan) { return plan.thread_count() > 1; },
     /*checks_backward_plan=*/true},
};

void test_results_are_bitwise_identical_on_any_executor(const TestCase& test_case) {
  const Problem<float> problem(test_case.config, test_case.steps, test_case.rows);
  Context serial_context;
  const Results<float> expected_inference = problem.forward(serial_context);
  const Results<float> expected_training = problem.run_forward_backward(serial_context);
  const auto check_executor = [&](Executor& executor) {
    Context context(&executor);
    context.impl().thread_costs_override = ThreadCosts{{.threads = test_case.threads}};
    CHECK(problem.forward(context) == expected_inference);
    const ExecutionPlan forward_plan = context.impl().last_plan;
    CHECK(problem.run_forward_backward(context) == expected_training);
    CHECK(test_case.is_expected_plan(test_case.checks_backward_plan ? context.impl().last_plan
                                                                    : forward_plan));
  };
  for (const int os_thread_count : {1, 2, 3, 4}) {
    for (const bool caller_participates : {true, false}) {
      ReverseOrderExecutor executor(os_thread_count, caller_participates);
      check_executor(executor);
    }
  }
  // Two callers compete for the pool.
  DelayedExecutor pool;
  const auto executor = make_default_executor();
  const auto run_on_both_executors = [&] {
    for (int repeat = 0; repeat < 3; ++repeat) check_executor(pool);
    Context context(executor.get());
    CHECK(problem.run_forward_backward(context) == expected_training);
  };
  std::thread second_caller(run_on_both_executors);
  run_on_both_executors();
  second_caller.join();
}

void test_interrupt_check_runs_on_calling_thread_and_stops_call(int os_thread_count) {
  const Problem<float> problem({.input_size = 1, .hidden_size = 256}, 1, 1);
  ReverseOrderExecutor executor(os_thread_count, /*caller_participates=*/true);
  Context context(&executor);
  std::thread::id callback_thread;
  const auto request_interrupt = [](void* data) {
    *static_cast<std::thread::id*>(data) = std::this_thread::get_id();
    return true;
  };
  context.set_interrupt_check(request_interrupt, &callback_thread);
  std::vector<float> y(256), h(256), c(256);
  const Call<float> long_call{.batch = {.steps = Index(1) << 40, .rows = 1}, .last_only = true};
  CHECK(throws_exception<Interrupted>([&] {
    forward<float>(context, problem.borrow_weights(), long_call, {problem.x.data()}, {y.data()},
                   {h.data(), c.data()});
  }));
  CHECK(callback_thread == std::this_thread::get_id());
}

}  // namespace

int main() {
  for (const TestCase& test_case : kTestCases)
    test_results_are_bitwise_identical_on_any_executor(test_case);
  test_interrupt_check_runs_on_calling_thread_and_stops_call(1);
  test_interrupt_check_runs_on_calling_thread_and_stops_call(3);
}

// After Stream::reserve, a step never locks, allocates or frees, with any plan.
//
// This program interposes glibc's functions, so it counts calls from any library on any thread.
#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <set>
#include <thread>

#include "problem.h"
#include "runtime/context.h"
#include "threads/thread_pool.h"

static std::atomic<long> violation_count{0};

#define FORWARD_TO(Result, name, target, parameters, arguments) \
  extern "C" Result name parameters noexcept {                  \
    ++violation_count;                                          \
    return target arguments;                                    \
  }
// dlsym allocates, so the allocator functions are called through their __libc_ aliases.
#define WRAP_ALLOCATOR(Result, name, target, parameters, arguments) \
  extern "C" Result target parameters;                              \
  FORWARD_TO(Result, name, target, parameters, arguments)
#define WRAP(Result, name, parameters, arguments)                                                  \
  FORWARD_TO(Result, name, reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name)), parameters, \
             arguments)

WRAP_ALLOCATOR(void*, malloc, __libc_malloc, (size_t bytes), (bytes))
WRAP_ALLOCATOR(void*, calloc, __libc_calloc, (size_t count, size_t bytes), (count, bytes))
WRAP_ALLOCATOR(void*, aligned_alloc, __libc_memalign, (size_t alignment, size_t bytes),
               (alignment, bytes))
WRAP_ALLOCATOR(void, free, __libc_free, (void* memory), (memory))
WRAP(void*, mmap,
     (void* address, size_t bytes, int protection, int flags, int descriptor, off_t offset),
     (address, bytes, protection, flags, descriptor, offset))
WRAP(int, munmap, (void* memory, size_t bytes), (memory, bytes))
WRAP(int, pthread_mutex_lock, (pthread_mutex_t * mutex), (mutex))

namespace {

// Offers four threads regardless of the core count, to cover more kinds of plan.
class FourThreadExecutor : public Executor {
 public:
  Offer offer() override { return {.threads = 4}; }
  void reserve(int count) override { reserve_thread_pool(count); }
  void run(int count, Task task, void* data) override { run_on_thread_pool(count, task, data); }
};

void test_wrappers_count_locks_and_allocations() {
  std::mutex mutex;
  const long initial_count = violation_count;
  const std::lock_guard lock(mutex);
  CHECK(violation_count > initial_count);
  const long count_after_lock = violation_count;
  Context context;
  CHECK(violation_count > count_after_lock);
}

// Returns the set of thread counts that the steps used.
std::set<int> run_steps_and_check(Executor& executor, Cell cell, Index batch_size,
                                  Index hidden_size, bool forces_plans) {
  constexpr Index kSteps = 300, kInputSize = 5;
  const Problem<float> problem(
      {.cell = cell, .input_size = kInputSize, .hidden_size = hidden_size, .num_layers = 2}, kSteps,
      batch_size);
  Context context(&executor);
  const std::vector<float> expected = problem.forward(context).y;
  const Weights<float> weights = problem.borrow_weights().packed(context);
  Stream<float> stream(problem.layer, batch_size);
  std::vector<float> y(expected.size());
  std::vector<int> thread_counts(kSteps);
  context.release_scratch();
  stream.reserve(context, weights);
  if (fork() == 0) _exit(0);
  wait(nullptr);

  // Step on another thread: a real-time thread usually does not create its stream.
  std::thread([&] {
    const long initial_count = violation_count;
    for (Index t = 0; t < kSteps; ++t) {
      if (forces_plans)
        context.impl().thread_costs_override = ThreadCosts{{.threads = int(t % 4 + 1)}};
      if (t % 50 == 49) std::this_thread::sleep_for(3 * kSpinTime);  // lets the workers sleep
      CHECK(stream.advance(context, weights, {.steps = 1, .rows = batch_size},
                           {&problem.x[t * batch_size * kInputSize], 0, kInputSize},
                           {&y[t * batch_size * hidden_size], 0, hidden_size}));
      thread_counts[t] = context.impl().last_plan.thread_count();
    }
    CHECK(violation_count == initial_count);
  }).join();
  CHECK(y == expected);
  return {thread_counts.begin(), thread_counts.end()};
}

}  // namespace

int main() {
  test_wrappers_count_locks_and_allocations();
  const auto default_executor = make_default_executor();
  FourThreadExecutor four_thread_executor;
  for (const Cell cell : {Cell::kLstm, Cell::kGru, Cell::kRnn}) {
    for (const Index batch_size : {1, 20}) {
      run_steps_and_check(*default_executor, cell, batch_size, 20, /*forces_plans=*/false);
      run_steps_and_check(*default_executor, cell, batch_size, 384, /*forces_plans=*/false);
      CHECK(run_steps_and_check(four_thread_executor, cell, batch_size, 384, /*forces_plans=*/true)
                .size() == 4);
    }
  }
}

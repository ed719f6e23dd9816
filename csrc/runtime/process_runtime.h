// The process-wide executor and memory pool that the bindings share, and their per-thread contexts.
#pragma once

#include <atomic>
#include <climits>

#include "runtime/context.h"
#include "runtime/memory_pool.h"
#include "threads/default_executor.h"
#include "threads/thread_pool.h"

namespace fastlstm {

// The default executor, with a core count override for tests. With the override, threads have no
// cost in the planner.
struct SharedExecutor : DefaultExecutor {
  std::atomic<int> core_count_override{0};

  Offer offer() override {
    return core_count_override ? make_override_offer() : DefaultExecutor::offer();
  }
  // Reserves nothing: workers that survive a fork() would make Python warn at every fork.
  void reserve(int) override {}
  int count_usable_threads() {
    return (core_count_override ? make_override_offer() : refresh_offer()).threads;
  }

 private:
  Offer make_override_offer() const {
    const auto cores = std::int16_t(core_count_override);
    return make_offer({cores, cores, 0});
  }
};

// For callers of the C interface, which may be real-time threads. It never uses OpenMP, which would
// allocate threads for each new caller.
struct RealTimeExecutor : Executor {
  explicit RealTimeExecutor(Executor& limiting_executor) : limiting_executor_(limiting_executor) {}

  // Removes the limit on `offer`, so that the next `reserve` can request more threads.
  void clear_reservation() { reserved_threads_ = INT_MAX; }
  Offer offer() override;
  void reserve(int count) override;
  void run(int count, Task task, void* data) override { run_on_thread_pool(count, task, data); }

 private:
  Executor& limiting_executor_;
  int reserved_threads_ = 1;  // limits `offer` on every thread
};

// The `check` of Context::set_interrupt_check. Null disables interrupts.
using InterruptCallback = bool (*)(void* data);

struct ProcessRuntime {
  MemoryPool memory_pool;
  SharedExecutor executor;

  // Sets the interrupt check of `context`, and applies the core count override.
  void configure_context(Context& context, InterruptCallback interrupt_callback);
};

// Intentionally leaked: arrays may be released during interpreter shutdown.
ProcessRuntime& get_process_runtime();

// Returns the plan of this thread's most recent layer or stream call.
ExecutionPlan& get_last_plan();

// Acquires this thread's context for the duration of one call.
class ScopedContext {
 public:
  explicit ScopedContext(InterruptCallback interrupt_callback);
  ScopedContext(const ScopedContext&) = delete;
  ~ScopedContext();

  Context& get() { return *context_; }

 private:
  std::unique_ptr<Context>& thread_local_slot_;
  std::unique_ptr<Context> context_;
};

}  // namespace fastlstm

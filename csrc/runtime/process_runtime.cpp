#include "runtime/process_runtime.h"

#include <algorithm>

#include "platform/process.h"
#include "threads/openmp.h"

namespace fastlstm {

ProcessRuntime& get_process_runtime() {
  static ProcessRuntime& runtime = *[] {
    register_fork_handlers(
        {.before = [] { get_process_runtime().memory_pool.mutex().lock(); },
         .in_parent = [] { get_process_runtime().memory_pool.mutex().unlock(); },
         .in_child = [] { get_process_runtime().memory_pool.mutex().unlock(); }});
    return new ProcessRuntime;
  }();
  return runtime;
}

Offer RealTimeExecutor::offer() {
  // If OpenMP has bound the caller to one CPU, the pool's workers would inherit that affinity.
  if (openmp::get_bound_cpu_count() > 0) return {};
  const Offer full_offer = limiting_executor_.offer();
  const int thread_count = std::min(full_offer.threads, reserved_threads_);
  return {
      .threads = thread_count,
      .slow_threads = std::max(0, full_offer.slow_threads - (full_offer.threads - thread_count))};
}

void RealTimeExecutor::reserve(int count) { reserve_thread_pool(reserved_threads_ = count); }

ExecutionPlan& get_last_plan() {
  thread_local ExecutionPlan plan;
  return plan;
}

void ProcessRuntime::configure_context(Context& context, InterruptCallback interrupt_callback) {
  context.set_interrupt_check(interrupt_callback, nullptr);
  context.impl().thread_costs_override.reset();
  if (executor.core_count_override)
    context.impl().thread_costs_override = ThreadCosts{executor.offer()};
}

static std::unique_ptr<Context>& get_thread_local_context() {
  thread_local std::unique_ptr<Context> context;
  return context;
}

// The context is moved out of its slot, so a reentrant call from a signal handler creates another.
ScopedContext::ScopedContext(InterruptCallback interrupt_callback)
    : thread_local_slot_(get_thread_local_context()), context_(std::move(thread_local_slot_)) {
  if (!context_)
    context_ = std::make_unique<Context>(&get_process_runtime().executor,
                                         &get_process_runtime().memory_pool);
  get_process_runtime().configure_context(*context_, interrupt_callback);
}

ScopedContext::~ScopedContext() {
  constexpr Index kRetainedScratchBytes = 256 << 10;
  context_->release_scratch(kRetainedScratchBytes);
  thread_local_slot_ = std::move(context_);
  get_process_runtime().memory_pool.record_call();
}

}  // namespace fastlstm

// The implementation of Context.
#pragma once

#include <optional>

#include "runtime/arena.h"
#include "runtime/execution_plan.h"
#include "threads/contention.h"
#include "threads/interrupt_check.h"

namespace fastlstm {

struct Context::Impl {
  Impl(Executor* user_executor, Allocator* allocator)
      : executor(user_executor), scratch(allocator) {}

  // Each public function calls this first.
  void begin_call() {
    scratch.rewind();
    interrupt.begin_call();
  }
  ThreadCosts get_thread_costs() const;

  Executor* executor;
  Arena scratch;
  InterruptCheck interrupt;
  ContentionMonitor contention_monitor;
  // Replaces the monitor's estimates, for example to get a deterministic plan in tests.
  std::optional<ThreadCosts> thread_costs_override;
  ExecutionPlan last_plan;
};

}  // namespace fastlstm

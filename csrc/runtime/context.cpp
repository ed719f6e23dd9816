#include "runtime/context.h"

namespace fastlstm {

Context::Context(Executor* executor, Allocator* allocator)
    : impl_(std::make_unique<Impl>(executor, allocator)) {}

Context::~Context() = default;

void Context::set_interrupt_check(bool (*check)(void*), void* data) {
  impl_->interrupt.check = check;
  impl_->interrupt.data = data;
}

void Context::release_scratch(Index retained_bytes) { impl_->scratch.shrink(retained_bytes); }

ThreadCosts Context::Impl::get_thread_costs() const {
  if (!executor) return {};
  return thread_costs_override ? *thread_costs_override
                               : contention_monitor.estimate_costs(executor->offer());
}

}  // namespace fastlstm

#include "threads/default_executor.h"

#include <algorithm>

#include "threads/openmp.h"
#include "threads/thread_pool.h"

namespace fastlstm {

std::unique_ptr<Executor> make_default_executor() { return std::make_unique<DefaultExecutor>(); }

// If OpenMP has bound the caller to one CPU, our pool's threads would inherit that affinity.
DefaultExecutor::DefaultExecutor(int core_quota)
    : core_quota_(core_quota), use_openmp_(openmp::get_bound_cpu_count() > 0) {
  // Initialize the static variables now, so that a fork() cannot happen during their
  // initialization.
  openmp::install_fork_handlers();
  reserve_thread_pool(1);
  count_usable_cores();
}

void DefaultExecutor::set_requested_threads(int thread_count) {
  limit_at_request_ = openmp::get_thread_limit();
  requested_threads_ = thread_count;
}

bool DefaultExecutor::runs_on_openmp() const { return use_openmp_ && openmp::is_available(); }

Offer DefaultExecutor::make_offer(CoreCounts cores) const {
  const int limit = openmp::get_thread_limit();
  int target_count = requested_threads_ ? requested_threads_.load() : limit;
  if (limit < limit_at_request_) target_count = std::min(target_count, limit);
  // Default to physical cores: SMT siblings share the FMA units and caches, so they add no
  // throughput.
  const bool is_explicit = requested_threads_ || openmp::has_environment_limit();
  const int thread_count = std::min(
      {target_count, int(is_explicit ? cores.logical : cores.physical), core_quota_.load()});
  const int performance_cores = cores.physical - cores.slow;
  return {.threads = thread_count,
          .slow_threads = cores.slow > 0 ? std::max(0, thread_count - performance_cores) : 0,
          .fewest_woken = runs_on_openmp() ? limit : 0};
}

Offer DefaultExecutor::refresh_offer() {
  const auto bound_cpu_count =
      std::int16_t(openmp::is_available() ? openmp::get_bound_cpu_count() : 0);
  const CoreCounts cores =
      bound_cpu_count ? CoreCounts{bound_cpu_count, bound_cpu_count, 0} : count_usable_cores();
  cached_cores_ = cores;
  cache_expiry_ = Clock::now() + std::chrono::milliseconds(2);
  return make_offer(cores);
}

Offer DefaultExecutor::offer() {
  return Clock::now() < cache_expiry_.load() ? make_offer(cached_cores_) : refresh_offer();
}

void DefaultExecutor::reserve(int count) {
  if (!runs_on_openmp()) reserve_thread_pool(count);
}

void DefaultExecutor::run(int count, Task task, void* data) {
  (runs_on_openmp() ? openmp::run : run_on_thread_pool)(count, task, data);
}

}  // namespace fastlstm

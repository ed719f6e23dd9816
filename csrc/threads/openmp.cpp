#include "threads/openmp.h"

#include <algorithm>
#include <atomic>
#include <climits>
#include <cstdlib>
#include <utility>

#include "platform/process.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace fastlstm::openmp {

// OMP_NUM_THREADS may be a list, whose first element applies to the outermost nesting level.
static int read_environment_limit() {
  static const int limit = [] {
    const char* const text = std::getenv("OMP_NUM_THREADS");
    return text ? int(std::clamp<long>(std::strtol(text, nullptr, 10), 0, INT_MAX)) : 0;
  }();
  return limit;
}

bool has_environment_limit() { return read_environment_limit() > 0; }

#ifdef _OPENMP
namespace {

// libgomp's pool does not survive fork(): the child's main thread would wait forever for its
// workers. So the pool is shut down before a fork. If it was not, the child's main thread must not
// use it.
bool may_have_inherited_pool = false;

bool register_pool_shutdown() {
#ifndef KMP_VERSION_MAJOR  // LLVM's runtime registers its own fork handlers
  may_have_inherited_pool = is_forked_child();
  const auto shut_down_pool = [] {
    if (is_available()) omp_pause_resource_all(omp_pause_soft);
  };
  register_fork_handlers({.before = shut_down_pool});
#endif
  return true;
}

}  // namespace

bool is_compiled_in() { return true; }
void set_torch_parallel_api(TorchParallelApi) {}
void install_fork_handlers() {
  [[maybe_unused]] static const bool is_registered = register_pool_shutdown();
}
int get_thread_limit() { return omp_get_max_threads(); }
int get_bound_cpu_count() {
  return omp_get_proc_bind() == omp_proc_bind_false ? 0 : omp_get_num_procs();
}
bool is_available() { return !may_have_inherited_pool || !is_process_main_thread(); }

// Always requests the whole pool: libgomp terminates the threads that a smaller parallel region
// does not use, and recreates them for the next larger one.
void run(int count, Executor::Task task, void* data) {
#pragma omp parallel num_threads(std::max(count, get_thread_limit()))
  for (int index = omp_get_thread_num(); index < count; index += omp_get_num_threads()) {
    task(data, index);
  }
}
#else
static std::atomic<const TorchParallelApi*> torch_api{nullptr};
static bool has_forked = false;  // PyTorch's pool is not shut down before a fork

bool is_compiled_in() { return false; }
void install_fork_handlers() {}

void set_torch_parallel_api(TorchParallelApi api) {
  has_forked = is_forked_child();
  register_fork_handlers({.in_child = [] { has_forked = true; }});
  torch_api = new TorchParallelApi(api);
}

int get_thread_limit() {
  std::uint32_t count = has_environment_limit() ? read_environment_limit() : INT_MAX;
  if (const TorchParallelApi* api = torch_api) api->get_num_threads(&count);
  return int(count);
}

int get_bound_cpu_count() { return 0; }
bool is_available() { return torch_api && !has_forked; }

void run(int count, Executor::Task task, void* data) {
  std::pair closure{task, data};
  const auto run_range = [](std::int64_t begin, std::int64_t end, void* user_data) {
    const auto [task, data] = *static_cast<decltype(closure)*>(user_data);
    for (auto index = begin; index < end; ++index) task(data, int(index));
  };
  torch_api.load()->parallel_for(0, count, 1, run_range, &closure);
}
#endif

}  // namespace fastlstm::openmp

// Access to OpenMP's thread limit and thread pool, which PyTorch shares. OpenMP is optional.
#pragma once

#include <cstdint>

#include "fastlstm/engine.h"

namespace fastlstm::openmp {

bool is_compiled_in();
// Must be called before the first fork().
void install_fork_handlers();

// Two functions of PyTorch's stable C interface, from torch/csrc/stable/c/shim.h
struct TorchParallelApi {
  using Body = void (*)(std::int64_t begin, std::int64_t end, void* data);
  std::int32_t (*parallel_for)(std::int64_t begin, std::int64_t end, std::int64_t grain_size, Body,
                               void*);
  std::int32_t (*get_num_threads)(std::uint32_t* count);
};
// In a build without OpenMP, `api` is the only access to OpenMP's pool and thread limit.
void set_torch_parallel_api(TorchParallelApi api);

// Returns this thread's limit from OMP_NUM_THREADS, PyTorch or threadpoolctl. If OpenMP is
// unavailable, only OMP_NUM_THREADS applies.
int get_thread_limit();
bool has_environment_limit();
// Returns the number of CPUs available to OpenMP if OMP_PROC_BIND is enabled, and 0 otherwise.
int get_bound_cpu_count();

// Returns false if OpenMP cannot be called, or if its pool was inherited through fork().
bool is_available();
// Implements Executor::run with a parallel region of max(count, get_thread_limit()) threads.
void run(int count, Executor::Task task, void* data);

}  // namespace fastlstm::openmp

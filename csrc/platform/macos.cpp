// The macOS implementation. posix.cpp has the parts shared with Linux.
#include <mach/mach.h>
#include <pthread.h>
#include <sys/sysctl.h>

#include <new>

#include "platform/os.h"
#include "platform/process.h"
#include "platform/scheduler.h"

namespace fastlstm {

// Returns 0 if `name` does not exist. A 32-bit value fills the low half of `value`.
static Index read_sysctl(const char* name) {
  Index value = 0;
  std::size_t size = sizeof(value);
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 ? value : 0;
}

// macOS has no CPU affinity, so the CPU numbers are synthetic, with the performance cores first.
// perflevel0 is the fastest level. macOS 11 has no perflevel entries.
Topology os::read_topology() {
  const Index core_count = max_index(1, read_sysctl("hw.physicalcpu"));
  const Index performance_core_count = read_sysctl("hw.perflevel0.physicalcpu");
  Topology topology;
  for (Index cpu = 0; cpu < read_sysctl("hw.logicalcpu"); ++cpu) {
    topology.core_by_cpu.push_back(int(cpu % core_count));
    topology.slow.set(cpu, performance_core_count > 0 && cpu >= performance_core_count);
  }
  return topology;
}

int read_core_quota() { return kNoCoreQuota; }

CpuSet os::get_allowed_cpus() { return {}; }
void copy_thread_affinity(ThreadHandle) {}

// The cores of a cluster share one L2. hw.l2cachesize, the fallback, describes the efficiency
// cores.
Index os::read_l2_bytes() {
  const Index bytes = read_sysctl("hw.perflevel0.l2cachesize");
  if (bytes == 0) return read_sysctl("hw.l2cachesize");
  return bytes / max_index(1, read_sysctl("hw.perflevel0.cpusperl2"));
}

// All Arm Macs support sdot, so compilers define __ARM_FEATURE_DOTPROD for them.
bool os::has_sdot() {
#ifdef __ARM_FEATURE_DOTPROD
  return true;
#else
  return false;
#endif
}

bool is_forked_child() { return false; }
bool is_process_main_thread() { return pthread_main_np(); }

// Uses Mach semaphores: sem_init always fails on macOS, and libdispatch is unsafe after fork().
Semaphore::Semaphore() {
  if (semaphore_create(mach_task_self(), &handle_, SYNC_POLICY_FIFO, 0) != KERN_SUCCESS)
    throw std::bad_alloc();
}
Semaphore::~Semaphore() { semaphore_destroy(mach_task_self(), handle_); }
void Semaphore::post() { semaphore_signal(handle_); }
void Semaphore::wait() {
  while (semaphore_wait(handle_) == KERN_ABORTED) continue;  // retry after a signal
}

}  // namespace fastlstm

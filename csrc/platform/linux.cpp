// The Linux implementation. posix.cpp has the parts shared with macOS.
#include <pthread.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "platform/os.h"
#include "platform/process.h"
#include "platform/scheduler.h"

namespace fastlstm {

// Parses a file in the format "0-3,8". Returns an empty list if the file does not exist.
static std::vector<int> read_integer_list(const std::string& path) {
  std::vector<int> numbers;
  std::FILE* const file = std::fopen(path.c_str(), "r");
  if (!file) return numbers;
  for (int first, last, field_count; (field_count = std::fscanf(file, "%d-%d", &first, &last)) > 0;
       std::fgetc(file)) {
    for (int number = first; number <= (field_count == 2 ? last : first); ++number)
      numbers.push_back(number);
  }
  std::fclose(file);
  return numbers;
}

Topology read_linux_topology(const std::string& root) {
  Topology topology;
  const auto is_valid_cpu = [&](int cpu) { return 0 <= cpu && cpu < int(topology.slow.size()); };
  std::vector<int> capacities;
  for (const int cpu : read_integer_list(root + "/system/cpu/online")) {
    if (!is_valid_cpu(cpu)) continue;
    const std::string directory = root + "/system/cpu/cpu" + std::to_string(cpu);
    const std::vector<int> siblings =
        read_integer_list(directory + "/topology/thread_siblings_list");
    const std::vector<int> capacity = read_integer_list(directory + "/cpu_capacity");
    topology.core_by_cpu.resize(cpu + 1, -1);
    capacities.resize(cpu + 1);
    if (!siblings.empty() && is_valid_cpu(siblings[0])) topology.core_by_cpu[cpu] = siblings[0];
    if (!capacity.empty()) capacities[cpu] = capacity[0];
  }
  // Intel lists its efficiency cores in cpu_atom. Arm reports a capacity per core, and often has a
  // single core with the maximum, so only cores below 2/3 of that count as efficiency cores.
  for (const int cpu : read_integer_list(root + "/cpu_atom/cpus")) {
    if (is_valid_cpu(cpu)) topology.slow.set(cpu);
  }
  const int max_capacity =
      capacities.empty() ? 0 : *std::max_element(capacities.begin(), capacities.end());
  for (std::size_t cpu = 0; cpu < capacities.size(); ++cpu) {
    if (capacities[cpu] > 0 && 3 * capacities[cpu] < 2 * max_capacity) topology.slow.set(cpu);
  }
  return topology;
}

Topology os::read_topology() { return read_linux_topology("/sys/devices"); }

int read_core_quota() { return read_cgroup_quota(""); }

CpuSet os::get_allowed_cpus() {
  static_assert(sizeof(CpuSet) == sizeof(cpu_set_t));
  CpuSet allowed;
  sched_getaffinity(0, sizeof(allowed), reinterpret_cast<cpu_set_t*>(&allowed));
  return allowed;
}

void copy_thread_affinity(ThreadHandle source) {
  cpu_set_t source_mask, current_mask;
  if (pthread_getaffinity_np(source, sizeof(source_mask), &source_mask) == 0 &&
      sched_getaffinity(0, sizeof(current_mask), &current_mask) == 0 &&
      !CPU_EQUAL(&source_mask, &current_mask)) {
    sched_setaffinity(0, sizeof(source_mask), &source_mask);
  }
}

// sysconf reports the size only on x86. In sysfs, index0 and index1 are the L1 caches, and the size
// has the format "1024K".
Index os::read_l2_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  if (const Index bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) return bytes;
#endif
  const std::string directory = "/sys/devices/system/cpu/cpu0/cache/index2/";
  const std::vector<int> kilobytes = read_integer_list(directory + "size");
  const auto sharing_cpu_count = Index(read_integer_list(directory + "shared_cpu_list").size());
  return kilobytes.empty() ? 0 : (Index(kilobytes[0]) << 10) / max_index(sharing_cpu_count, 1);
}

bool os::has_sdot() {
#ifdef __aarch64__
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return false;
#endif
}

bool is_forked_child() {
  constexpr unsigned kForkedWithoutExec = 0x40;  // PF_FORKNOEXEC in field 9; see proc(5)
  std::FILE* const file = std::fopen("/proc/self/stat", "r");
  if (!file) return false;
  char line[256] = {};
  const bool was_read = std::fread(line, 1, sizeof(line) - 1, file) > 0;
  std::fclose(file);
  const char* const name_end = was_read ? std::strrchr(line, ')') : nullptr;
  unsigned flags = 0;
  if (name_end) std::sscanf(name_end, ") %*c %*d %*d %*d %*d %*d %u", &flags);
  return flags & kForkedWithoutExec;
}

// glibc has gettid only from version 2.30 on.
bool is_process_main_thread() { return syscall(SYS_gettid) == getpid(); }

Semaphore::Semaphore() { sem_init(&handle_, 0, 0); }
Semaphore::~Semaphore() { sem_destroy(&handle_); }
void Semaphore::post() { sem_post(&handle_); }
void Semaphore::wait() {
  while (sem_wait(&handle_) != 0) continue;  // retry on EINTR
}

}  // namespace fastlstm

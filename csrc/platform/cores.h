// CPU topology, CPU quota and thread affinity.
#pragma once

#include <bitset>
#include <climits>
#include <cstdint>
#include <string>
#include <thread>
#include <vector>

namespace fastlstm {

// Indexed by the operating system's logical CPU number.
using CpuSet = std::bitset<1024>;

struct alignas(8) CoreCounts {  // aligned so that std::atomic<CoreCounts> is lock-free
  std::int16_t logical;
  std::int16_t physical;
  std::int16_t slow;  // the efficiency cores among `physical`, on a hybrid CPU
};

struct Topology {
  // The first logical CPU of each CPU's core. A CPU without a nonnegative entry counts as its own
  // core.
  std::vector<int> core_by_cpu;
  CpuSet slow;

  CoreCounts count_cores(const CpuSet& allowed) const;
};

// Parses the sysfs device tree at `root`. If it is missing, each CPU counts as a performance core.
Topology read_linux_topology(const std::string& root);

// Counts the cores in this thread's affinity mask. Only the first call allocates.
CoreCounts count_usable_cores();

constexpr int kNoCoreQuota = INT_MAX;

// Returns the CPU quota of this process's container in cores, rounded up, or kNoCoreQuota. The
// affinity mask does not reflect a quota. Only Linux is supported.
int read_core_quota();
// The Linux implementation, for cgroup v1 and v2. `root` is the prefix of /proc and /sys.
int read_cgroup_quota(const std::string& root);

// copy_thread_affinity gives this thread the affinity mask of `source`, which must be running. It
// has no effect except on Linux.
using ThreadHandle = std::thread::native_handle_type;
ThreadHandle get_current_thread_handle();
void copy_thread_affinity(ThreadHandle source);

}  // namespace fastlstm

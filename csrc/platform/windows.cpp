// The Windows implementation.
#include <windows.h>

#include <algorithm>
#include <bit>
#include <system_error>

#include "platform/os.h"
#include "platform/process.h"
#include "platform/scheduler.h"

namespace fastlstm {
namespace {

// Windows numbers CPUs within processor groups of up to 64. A thread starts in one group.
constexpr int kProcessorGroupSize = 64;

CpuSet to_cpu_set(const GROUP_AFFINITY& affinity) {
  return CpuSet(affinity.Mask) << kProcessorGroupSize * affinity.Group;
}

// The records have variable sizes.
void for_each_processor_record(LOGICAL_PROCESSOR_RELATIONSHIP kind, auto body) {
  using Record = SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX;
  DWORD bytes = 0;
  GetLogicalProcessorInformationEx(kind, nullptr, &bytes);
  std::vector<char> records(bytes);
  const auto get_record = [&](DWORD offset) {
    return reinterpret_cast<Record*>(records.data() + offset);
  };
  if (!GetLogicalProcessorInformationEx(kind, get_record(0), &bytes)) return;
  for (DWORD offset = 0; offset < bytes; offset += get_record(offset)->Size)
    body(*get_record(offset));
}

}  // namespace

// A higher EfficiencyClass means a faster core.
Topology os::read_topology() {
  std::vector<PROCESSOR_RELATIONSHIP> cores;
  BYTE max_efficiency_class = 0;
  for_each_processor_record(RelationProcessorCore, [&](const auto& record) {
    cores.push_back(record.Processor);
    max_efficiency_class = std::max(max_efficiency_class, record.Processor.EfficiencyClass);
  });
  Topology topology;
  topology.core_by_cpu.assign(topology.slow.size(), -1);
  for (const PROCESSOR_RELATIONSHIP& core : cores) {
    const GROUP_AFFINITY& affinity = core.GroupMask[0];
    const CpuSet cpus = to_cpu_set(affinity);
    for (std::size_t cpu = 0; cpu < cpus.size(); ++cpu) {
      if (cpus[cpu])
        topology.core_by_cpu[cpu] =
            kProcessorGroupSize * affinity.Group + std::countr_zero(affinity.Mask);
    }
    if (core.EfficiencyClass < max_efficiency_class) topology.slow |= cpus;
  }
  return topology;
}

int read_core_quota() { return kNoCoreQuota; }

CpuSet os::get_allowed_cpus() {
  GROUP_AFFINITY affinity{};
  GetThreadGroupAffinity(GetCurrentThread(), &affinity);
  return to_cpu_set(affinity);
}

// On Windows, the process affinity applies to all threads, so there is nothing to copy.
ThreadHandle get_current_thread_handle() { return {}; }
void copy_thread_affinity(ThreadHandle) {}

Index os::read_l2_bytes() {
  const CpuSet performance_cpus = ~read_topology().slow;
  Index bytes = 0;
  for_each_processor_record(RelationCache, [&](const auto& record) {
    if (record.Cache.Level == 2 && (to_cpu_set(record.Cache.GroupMask) & performance_cpus).any())
      bytes = record.Cache.CacheSize;
  });
  return bytes;
}

bool os::has_sdot() { return false; }

char* os::map_pages(Index bytes) {
  return static_cast<char*>(VirtualAlloc(nullptr, bytes, MEM_COMMIT | MEM_RESERVE, PAGE_READWRITE));
}

void os::unmap_pages(char* memory, Index) { VirtualFree(memory, 0, MEM_RELEASE); }

void os::advise_huge_pages(char*, Index) {}

void register_fork_handlers(const ForkHandlers&) {}
bool is_forked_child() { return false; }

std::chrono::nanoseconds get_thread_cpu_time() {
  FILETIME start, end, kernel_time{}, user_time{};
  GetThreadTimes(GetCurrentThread(), &start, &end, &kernel_time, &user_time);
  const auto to_nanoseconds = [](FILETIME time) {
    return 100 * (std::int64_t(time.dwHighDateTime) << 32 | time.dwLowDateTime);
  };
  return std::chrono::nanoseconds(to_nanoseconds(kernel_time) + to_nanoseconds(user_time));
}

Semaphore::Semaphore() : handle_(CreateSemaphoreW(nullptr, 0, MAXLONG, nullptr)) {
  if (!handle_) throw std::system_error(int(GetLastError()), std::system_category());
}
Semaphore::~Semaphore() { CloseHandle(handle_); }
void Semaphore::post() { ReleaseSemaphore(handle_, 1, nullptr); }
void Semaphore::wait() { WaitForSingleObject(handle_, INFINITE); }

}  // namespace fastlstm

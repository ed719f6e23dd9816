#include "platform/cores.h"

#include <algorithm>

#include "platform/os.h"

namespace fastlstm {

CoreCounts Topology::count_cores(const CpuSet& allowed) const {
  CpuSet cores;
  for (std::size_t cpu = 0, remaining = allowed.count(); remaining > 0; ++cpu) {
    if (!allowed[cpu]) continue;
    --remaining;
    cores.set(cpu < core_by_cpu.size() && core_by_cpu[cpu] >= 0 ? core_by_cpu[cpu] : cpu);
  }
  const CpuSet slow_cores = cores & slow;
  return {.logical = std::int16_t(allowed.count()),
          .physical = std::int16_t(cores.count()),
          .slow = std::int16_t(slow_cores == cores ? 0 : slow_cores.count())};
}

CoreCounts count_usable_cores() {
  // Intentionally leaked: other threads may still be running during process exit.
  static const Topology& topology = *new Topology(os::read_topology());
  CpuSet allowed = os::get_allowed_cpus();
  if (allowed.none()) {
    const std::size_t cpu_count =
        std::clamp<std::size_t>(std::thread::hardware_concurrency(), 1, allowed.size());
    allowed = allowed.set() >> (allowed.size() - cpu_count);
  }
  return topology.count_cores(allowed);
}

}  // namespace fastlstm

// The default thread count, for fake sysfs CPU topologies.
#include <filesystem>
#include <fstream>

#include "problem.h"
#include "threads/default_executor.h"
#include "threads/openmp.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace {

const std::filesystem::path kRoot = "fake_sysfs_devices";

void write_file(const std::string& name, const std::string& line) {
  std::filesystem::create_directories((kRoot / name).parent_path());
  std::ofstream(kRoot / name) << line << '\n';
}

void write_for_each_cpu(int cpu_count, const char* name, auto get_line) {
  write_file("system/cpu/online", "0-" + std::to_string(cpu_count - 1));
  for (int cpu = 0; cpu < cpu_count; ++cpu)
    write_file("system/cpu/cpu" + std::to_string(cpu) + "/" + name, get_line(cpu));
}

Topology read_and_remove_topology() {
  const Topology topology = read_linux_topology(kRoot.string());
  std::filesystem::remove_all(kRoot);
  return topology;
}

bool has_default_offer(const Topology& topology, unsigned long long affinity_mask, int threads,
                       int slow_threads) {
  const Offer offer = DefaultExecutor(kNoCoreQuota).make_offer(topology.count_cores(affinity_mask));
  return offer.threads == threads && offer.slow_threads == slow_threads;
}

void test_smt_siblings_count_as_one_core() {
  write_for_each_cpu(16, "topology/thread_siblings_list", [](int cpu) {
    return std::to_string(cpu % 8) + "," + std::to_string(cpu % 8 + 8);
  });
  const Topology topology = read_and_remove_topology();
  CHECK(has_default_offer(topology, 0xffff, 8, 0));
  CHECK(has_default_offer(topology, 0x0303, 2, 0));
  CHECK(has_default_offer(topology, 0x0c03, 4, 0));

  DefaultExecutor executor(kNoCoreQuota);
  executor.set_requested_threads(64);
  CHECK(executor.make_offer(topology.count_cores(0xffff)).threads == 16);
  executor.set_core_quota(3);
  CHECK(executor.make_offer(topology.count_cores(0xffff)).threads == 3);
}

// Two performance cores with two SMT threads each, and eight efficiency cores.
void test_intel_efficiency_cores_are_slow() {
  write_for_each_cpu(12, "topology/thread_siblings_list", [](int cpu) {
    return cpu < 4 ? std::to_string(cpu & 2) + "-" + std::to_string(cpu | 1) : std::to_string(cpu);
  });
  write_file("cpu_atom/cpus", "4-11");
  const Topology topology = read_and_remove_topology();
  CHECK(has_default_offer(topology, 0xfff, 10, 8));
  CHECK(has_default_offer(topology, 0x00f, 2, 0));
  CHECK(has_default_offer(topology, 0xff0, 8, 0));
}

void test_only_low_capacity_arm_cores_are_slow() {
  write_for_each_cpu(8, "cpu_capacity", [](int cpu) {
    return cpu < 4 ? "280" : cpu < 7 ? "855" : "1024";
  });
  CHECK(has_default_offer(read_and_remove_topology(), 0xff, 8, 4));
}

}  // namespace

int main() {
#ifdef _OPENMP
  omp_set_num_threads(64);  // OpenMP's default limit is the real CPU count
#endif
  CHECK(!openmp::has_environment_limit());
  CHECK(has_default_offer(read_and_remove_topology(), 0x3f, 6, 0));
  test_smt_siblings_count_as_one_core();
  test_intel_efficiency_cores_are_slow();
  test_only_low_capacity_arm_cores_are_slow();
}

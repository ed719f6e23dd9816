// The CPU quota of a container, for fake cgroup file trees.
#include <filesystem>
#include <fstream>
#include <map>

#include "problem.h"
#include "threads/default_executor.h"

namespace {

// `membership` is the content of /proc/self/cgroup. The keys of `files` are relative to
// /sys/fs/cgroup.
int read_fake_quota(const std::string& membership,
                    const std::map<std::string, std::string>& files) {
  std::string root = std::filesystem::temp_directory_path() / "fastlstm_cgroup_XXXXXX";
  CHECK(mkdtemp(root.data()) != nullptr);
  const auto write_file = [](const std::filesystem::path& path, const std::string& content) {
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << content;
  };
  if (!membership.empty()) write_file(root + "/proc/self/cgroup", membership);
  for (const auto& [name, content] : files) write_file(root + "/sys/fs/cgroup/" + name, content);
  const int quota = read_cgroup_quota(root);
  std::filesystem::remove_all(root);
  return quota;
}

void test_missing_or_unlimited_quota_is_no_quota() {
  CHECK(read_fake_quota("", {}) == kNoCoreQuota);
  CHECK(read_fake_quota("0::/\n", {{"cpu.max", "max 100000\n"}}) == kNoCoreQuota);
  CHECK(read_fake_quota("4:cpu:/\n", {{"cpu/cpu.cfs_quota_us", "-1\n"},
                                      {"cpu/cpu.cfs_period_us", "9\n"}}) == kNoCoreQuota);
}

void test_v2_quota_is_rounded_up() {
  CHECK(read_fake_quota("0::/\n", {{"cpu.max", "150000 100000\n"}}) == 2);
  CHECK(read_fake_quota("0::/\n", {{"cpu.max", "200000 100000\n"}}) == 2);
}

void test_quota_is_minimum_over_ancestors() {
  CHECK(read_fake_quota("0::/a/b\n",
                        {{"a/cpu.max", "50000 100000\n"}, {"a/b/cpu.max", "max 100000\n"}}) == 1);
  CHECK(read_fake_quota("0::/a/b:c\n", {{"a/cpu.max", "800000 100000\n"},
                                        {"a/b:c/cpu.max", "300000 100000\n"}}) == 3);
}

void test_v1_quota_is_read_from_mount_point_if_path_is_missing() {
  CHECK(read_fake_quota("5:cpuset:/\n4:cpu,cpuacct:/docker/not-mounted-here\n",
                        {{"cpu,cpuacct/cpu.cfs_quota_us", "300000\n"},
                         {"cpu,cpuacct/cpu.cfs_period_us", "100000\n"}}) == 3);
}

void test_v1_controllers_may_be_in_any_order() {
  CHECK(read_fake_quota("3:cpuacct,cpu:/box\n",
                        {{"cpu,cpuacct/box/cpu.cfs_quota_us", "200000\n"},
                         {"cpu,cpuacct/box/cpu.cfs_period_us", "100000\n"}}) == 2);
}

void test_v1_hierarchy_without_cpu_controller_is_ignored() {
  CHECK(read_fake_quota("5:cpuset:/box\n", {{"cpu/box/cpu.cfs_quota_us", "200000\n"},
                                            {"cpu/box/cpu.cfs_period_us", "100000\n"}}) ==
        kNoCoreQuota);
}

void test_malformed_files_are_ignored() {
  for (const char* content : {"", "100000", "100000 0", "text", "99999999999999999999 1"})
    CHECK(read_fake_quota("malformed\n0::/\n", {{"cpu.max", content}}) == kNoCoreQuota);
}

void test_default_executor_is_limited_by_quota() {
  constexpr CoreCounts kCores{.logical = 1024, .physical = 1024, .slow = 0};
  DefaultExecutor limited_executor(read_fake_quota("0::/\n", {{"cpu.max", "250000 100000\n"}}));
  limited_executor.set_requested_threads(1024);
  CHECK(limited_executor.make_offer(kCores).threads == 3);

  DefaultExecutor default_executor;
  default_executor.set_requested_threads(1024);
  CHECK(default_executor.make_offer(kCores).threads == std::min(1024, read_cgroup_quota("")));
}

}  // namespace

int main() {
  test_missing_or_unlimited_quota_is_no_quota();
  test_v2_quota_is_rounded_up();
  test_quota_is_minimum_over_ancestors();
  test_v1_quota_is_read_from_mount_point_if_path_is_missing();
  test_v1_controllers_may_be_in_any_order();
  test_v1_hierarchy_without_cpu_controller_is_ignored();
  test_malformed_files_are_ignored();
  test_default_executor_is_limited_by_quota();
}

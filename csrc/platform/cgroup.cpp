// The CPU quota of Linux control groups. See cgroups(7).
#include <algorithm>
#include <charconv>
#include <cstdio>
#include <string_view>

#include "platform/cores.h"

namespace fastlstm {
namespace {

// Returns an empty string if the file cannot be read.
std::string read_file(const std::string& path) {
  std::string content;
  std::FILE* const file = std::fopen(path.c_str(), "re");
  if (!file) return content;
  char buffer[256];
  while (const std::size_t count = std::fread(buffer, 1, sizeof(buffer), file))
    content.append(buffer, count);
  std::fclose(file);
  return content;
}

// Removes the first field and its separator from `text`, and returns the field.
std::string_view pop_field(std::string_view& text, char separator) {
  const std::string_view field = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), field.size() + 1));
  return field;
}

// Returns 0 if `text` does not start with an integer.
std::int64_t parse_integer(std::string_view text) {
  std::int64_t value = 0;
  std::from_chars(text.data(), text.data() + text.size(), value);
  return value;
}

// Returns quota / period for one cgroup directory, rounded up, or kNoCoreQuota.
int read_directory_quota(const std::string& directory, bool is_v1) {
  const std::string content = is_v1 ? read_file(directory + "/cpu.cfs_quota_us") + ' ' +
                                          read_file(directory + "/cpu.cfs_period_us")
                                    : read_file(directory + "/cpu.max");
  std::string_view fields = content;
  const std::int64_t quota = parse_integer(pop_field(fields, ' '));
  const std::int64_t period = parse_integer(fields);
  // An unlimited quota is "max" in v2, and -1 in v1.
  if (quota <= 0 || period <= 0) return kNoCoreQuota;
  return int(std::min<std::int64_t>((quota - 1) / period + 1, kNoCoreQuota));
}

// Returns the minimum quota of `cgroup_path` and its ancestors. In a container, the cgroup itself
// is often mounted at `mount_point`, so the deeper directories need not exist.
int read_hierarchy_quota(const std::string& mount_point, std::string_view cgroup_path, bool is_v1) {
  int min_quota = kNoCoreQuota;
  std::string directory = mount_point;
  do {
    directory.append("/").append(pop_field(cgroup_path, '/'));
    min_quota = std::min(min_quota, read_directory_quota(directory, is_v1));
  } while (!cgroup_path.empty());
  return min_quota;
}

}  // namespace

int read_cgroup_quota(const std::string& root) {
  const std::string mount_root = root + "/sys/fs/cgroup/";
  const std::string content = read_file(root + "/proc/self/cgroup");
  int min_quota = kNoCoreQuota;
  // Each line is "hierarchy-ID:controllers:path". In v2, the list of controllers is empty.
  for (std::string_view lines = content; !lines.empty();) {
    std::string_view fields = pop_field(lines, '\n');
    pop_field(fields, ':');
    const std::string controllers(pop_field(fields, ':'));
    const std::string_view cgroup_path = fields;
    if (controllers.empty()) {
      min_quota =
          std::min(min_quota, read_hierarchy_quota(mount_root, cgroup_path, /*is_v1=*/false));
    } else if (("," + controllers + ",").find(",cpu,") != std::string::npos) {
      // A v1 mount is named for its controllers in any order, and has the symbolic link "cpu".
      for (const char* mount_name : {controllers.c_str(), "cpu", "cpu,cpuacct"}) {
        min_quota = std::min(
            min_quota, read_hierarchy_quota(mount_root + mount_name, cgroup_path, /*is_v1=*/true));
      }
    }
  }
  return min_quota;
}

}  // namespace fastlstm

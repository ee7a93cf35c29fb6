#include "device/host_memory.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <optional>
#include <sstream>

namespace memstow {
namespace {

// A list may end in nulls.
struct CgroupFiles {
  std::array<const char*, 2> limits;
  const char* usage;
  // The keys in memory.stat of what the kernel takes back before it kills.
  std::array<const char*, 3> reclaimable_keys;
};

constexpr CgroupFiles kVersion1{{"/memory.limit_in_bytes"},
                                "/memory.usage_in_bytes",
                                {"total_active_file", "total_inactive_file"}};
// Past memory.high a process is not killed, but slowed almost to a stop.
constexpr CgroupFiles kVersion2{{"/memory.max", "/memory.high"},
                                "/memory.current",
                                {"active_file", "inactive_file", "slab_reclaimable"}};

struct Cgroup {
  const CgroupFiles* files;
  std::string mount_point;
  std::string path;  // below the mount point
};

std::string read_text(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

// Empty for a missing file, and for the word "max".
std::optional<std::size_t> read_number(const std::string& path) {
  std::size_t number = 0;
  if (std::ifstream(path) >> number) return number;
  return std::nullopt;
}

// The number on the line that starts with `key`, or 0.
std::size_t field(const std::string& text, const std::string& key) {
  const std::size_t at = ("\n" + text).find("\n" + key + " ");
  return at == std::string::npos ? 0 : std::strtoull(text.c_str() + at + key.size(), nullptr, 10);
}

bool lists_memory(const std::string& comma_separated) {
  return ("," + comma_separated + ",").find(",memory,") != std::string::npos;
}

// Lines read "id:controllers:path". Where both versions are in use, v1 has the controller.
std::optional<Cgroup> find_membership(const std::string& root) {
  std::optional<Cgroup> found;
  std::ifstream lines(root + "/proc/self/cgroup");
  for (std::string id, controllers, path;
       getline(lines, id, ':') && getline(lines, controllers, ':') && getline(lines, path);) {
    if (lists_memory(controllers)) return Cgroup{&kVersion1, "", path};
    if (controllers.empty()) found = Cgroup{&kVersion2, "", path};
  }
  return found;
}

std::optional<Cgroup> find_cgroup(const std::string& root) {
  std::optional<Cgroup> cgroup = find_membership(root);
  if (!cgroup) return std::nullopt;
  std::ifstream lines(root + "/proc/self/mountinfo");
  for (std::string line; getline(lines, line);) {
    std::string skipped, mounted_path, mount_point, type, options;
    std::istringstream words(line);
    words >> skipped >> skipped >> skipped >> mounted_path >> mount_point;
    while (words >> skipped && skipped != "-") continue;
    words >> type >> skipped >> options;
    const bool is_ours =
        cgroup->files == &kVersion1 ? type == "cgroup" && lists_memory(options) : type == "cgroup2";
    if (!is_ours) continue;
    // A container often has its own cgroup mounted as the top of the tree.
    if (mounted_path != "/") {
      const bool below = (cgroup->path + "/").starts_with(mounted_path + "/");
      cgroup->path = below ? cgroup->path.substr(mounted_path.size()) : "";
    }
    cgroup->mount_point = root + mount_point;
    return cgroup;
  }
  return std::nullopt;
}

// Lowers `info` to what one cgroup allows, if that cgroup has a limit.
void apply_limit(const std::string& folder, const CgroupFiles& files, std::size_t machine_bytes,
                 MemoryInfo& info) {
  const std::string stat = read_text(folder + "/memory.stat");
  // Version 1 gives here the lowest limit of all parents, which a container may not be able to see.
  const std::size_t inherited = field(stat, "hierarchical_memory_limit");
  std::size_t limit = inherited > 0 ? inherited : kUnlimited;
  for (const char* name : files.limits) {
    if (name) limit = std::min(limit, read_number(folder + name).value_or(kUnlimited));
  }
  if (limit >= machine_bytes) return;
  std::size_t used = read_number(folder + files.usage).value_or(0);
  for (const char* key : files.reclaimable_keys) {
    if (key) used = subtract_or_zero(used, field(stat, key));
  }
  info.total_bytes = std::min(info.total_bytes, limit);
  info.free_bytes = std::min(info.free_bytes, subtract_or_zero(limit, used));
}

}  // namespace

MemoryInfo HostMemory::read() const {
  const std::string meminfo = read_text(root_ + "/proc/meminfo");
  const std::size_t machine_bytes = field(meminfo, "MemTotal:") * KiB;
  MemoryInfo info{field(meminfo, "MemAvailable:") * KiB, machine_bytes};
  // Looked up each time: a process can be moved to another cgroup.
  if (std::optional<Cgroup> cgroup = find_cgroup(root_)) {
    for (std::string& path = cgroup->path;; path.resize(path.rfind('/'))) {
      apply_limit(cgroup->mount_point + path, *cgroup->files, machine_bytes, info);
      if (path.find('/') == std::string::npos) break;
    }
  }
  return info;
}

}  // namespace memstow

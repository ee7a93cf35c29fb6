#pragma once

#include <unistd.h>

#include <string>

#include "device/device.h"

namespace memstow {

inline std::size_t system_page_bytes() { return static_cast<std::size_t>(sysconf(_SC_PAGESIZE)); }

// The whole system pages that lie within some addresses.
inline Run whole_system_pages(Run bytes) {
  return {round_up(bytes.first, system_page_bytes()), round_down(bytes.end, system_page_bytes())};
}

// Reads how much memory the machine and this process's cgroups (v1 or v2) have left.
class HostMemory {
 public:
  // `root` is put before /proc and /sys, so that tests can supply both.
  explicit HostMemory(std::string root = "") : root_(std::move(root)) {}

  // Returns the tightest figures among the machine, the cgroup and its ancestors. Page cache and
  // reclaimable slab count as free.
  MemoryInfo read() const;

 private:
  std::string root_;
};

}  // namespace memstow

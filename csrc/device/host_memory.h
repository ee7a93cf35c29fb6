#pragma once

#include <unistd.h>

#include <string>

#include "device/device.h"

namespace memstow {

inline std::size_t system_page_bytes() { return static_cast<std::size_t>(sysconf(_SC_PAGESIZE)); }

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

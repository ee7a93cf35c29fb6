#pragma once

#include <string>

#include "device/device.h"

namespace memstow {

// Reads how much memory the machine and this process's cgroups (v1 or v2) have left.
class HostMemory {
 public:
  // `root` is put before /proc and /sys, so that tests can supply both.
  explicit HostMemory(std::string root = "") : root_(std::move(root)) {}

  // The tightest of the machine, the cgroup and its ancestors. Page cache counts as free.
  MemoryInfo read() const;

 private:
  std::string root_;
};

}  // namespace memstow

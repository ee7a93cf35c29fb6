#pragma once

#include <cstdint>

#include "offload/mappings.h"

namespace memstow::offload {

// Numbers this process's forks, and knows which of the children may still read its files.
//
// Each child inherits a mapping that holds a lock on one byte of a nameless file. The kernel lets
// go of that lock when the child and its own children have all ended or run another program.
// Closing every descriptor, as a daemon does, does not fool it. Not thread-safe.
class Forks {
 public:
  // How many there have been.
  std::uint64_t count() const { return count_; }
  // Whether a child of the forks from `first` up to `end` may be alive.
  bool has_children(std::uint64_t first, std::uint64_t end) const noexcept;

  void before_fork(bool must_follow) noexcept;
  void after_fork_in_parent() noexcept { token_ = {}; }
  // The child keeps its token for good, and counts its own forks.
  void after_fork_in_child() noexcept;

 private:
  Descriptor locks_;
  Mapping token_;
  std::uint64_t count_ = 0;
  // The forks before this one include one whose child could not be followed.
  std::uint64_t unknown_end_ = 0;
};

}  // namespace memstow::offload

#pragma once

#include <atomic>

namespace memstow {

// A memory fence with a light side for a hot path and a heavy side for a rare one, like Folly's
// asymmetric thread fence. Together they order memory as two full fences do. The light side only
// restrains the compiler, because the heavy side has the kernel interrupt every running thread of
// the process. Without membarrier(2), both are full fences.
class AsymmetricFence {
 public:
  AsymmetricFence();

  bool has_membarrier() const { return has_membarrier_.load(std::memory_order_relaxed); }
  void light() const {
    if (has_membarrier()) [[likely]] {
      std::atomic_signal_fence(std::memory_order_seq_cst);
    } else {
      full();
    }
  }
  void heavy();

 private:
  static void full();

  std::atomic<bool> has_membarrier_;
};

}  // namespace memstow

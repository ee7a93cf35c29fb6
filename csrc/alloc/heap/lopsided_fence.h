#pragma once

#include <atomic>

namespace memstow {

// A memory fence in two halves, for a path taken all the time and one taken rarely. Together they
// order like two full fences, but the light half costs nothing: the heavy half has the kernel
// interrupt every running thread of the process. Without membarrier(2), both are full fences.
class LopsidedFence {
 public:
  LopsidedFence();

  bool is_light_free() const { return kernel_helps_.load(std::memory_order_relaxed); }
  void light() const {
    if (is_light_free()) [[likely]] {
      std::atomic_signal_fence(std::memory_order_seq_cst);
    } else {
      full();
    }
  }
  void heavy();

 private:
  static void full();

  std::atomic<bool> kernel_helps_;
};

}  // namespace memstow

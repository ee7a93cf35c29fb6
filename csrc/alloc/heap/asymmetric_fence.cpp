#include "alloc/heap/asymmetric_fence.h"

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <thread>

namespace memstow {
namespace {

bool membarrier(int command) { return syscall(SYS_membarrier, command, 0, 0) == 0; }

}  // namespace

AsymmetricFence::AsymmetricFence()
    : has_membarrier_(membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED)) {}

void AsymmetricFence::heavy() {
  if (has_membarrier_ && !membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)) {
    // A sandbox has forbidden the call since it was registered. Sleep, so that threads which have
    // just used a light fence have ample time to make their writes visible.
    has_membarrier_ = false;
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  full();
}

void AsymmetricFence::full() {
#ifdef __SANITIZE_THREAD__
  __sync_synchronize();  // ThreadSanitizer refuses the standard spelling
#else
  std::atomic_thread_fence(std::memory_order_seq_cst);
#endif
}

}  // namespace memstow

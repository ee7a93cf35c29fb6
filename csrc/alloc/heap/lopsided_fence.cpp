#include "alloc/heap/lopsided_fence.h"

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <thread>

namespace memstow {
namespace {

bool membarrier(int command) { return syscall(SYS_membarrier, command, 0, 0) == 0; }

}  // namespace

LopsidedFence::LopsidedFence()
    : kernel_helps_(membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED)) {}

void LopsidedFence::heavy() {
  if (kernel_helps_ && !membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)) {
    // A sandbox has forbidden the call since. Give light fences under way ample time to land.
    kernel_helps_ = false;
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  full();
}

void LopsidedFence::full() {
#ifdef __SANITIZE_THREAD__
  __sync_synchronize();  // ThreadSanitizer refuses the standard spelling
#else
  std::atomic_thread_fence(std::memory_order_seq_cst);
#endif
}

}  // namespace memstow

#pragma once

#include <cstddef>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "alloc/detour.h"
#include "alloc/fork_aware.h"

namespace memstow {

// Measures what one kernel allocates, on its own thread and on the workers that it wakes, without
// touching the heap's counters. One measurement runs at a time.
class Meter final : private ForkAware {
 public:
  explicit Meter(DetourCount& detours) : running_(detours) { watch_forks(*this); }
  ~Meter() { stop_watching_forks(*this); }

  // `is_bystander` tells whether the calling thread is busy with other work, and must not count.
  void start(bool (*is_bystander)());
  // The sum of the threads' peaks, which holds however their timing overlaps.
  std::size_t stop();

  bool is_running() const { return running_.is_on(); }
  void count_allocation(void* block, std::size_t bytes) noexcept;
  void count_free(void* block) noexcept;

 private:
  struct Usage {
    std::size_t live = 0, peak = 0;
  };

  void before_fork() noexcept override { mutex_.lock(); }
  void after_fork_in_parent() noexcept override { mutex_.unlock(); }
  void after_fork_in_child() noexcept override;

  Detour running_;
  std::mutex mutex_;
  std::size_t untracked_bytes_ = 0;
  std::thread::id owner_;
  bool (*is_bystander_)() = nullptr;
  std::unordered_map<std::thread::id, Usage> threads_;
  std::unordered_map<void*, std::pair<Usage*, std::size_t>> blocks_;
};

}  // namespace memstow

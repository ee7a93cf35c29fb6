#pragma once

#include <list>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "alloc/allocator.h"
#include "alloc/fork_aware.h"
#include "alloc/slow_path_flag.h"

namespace memstow {

// Measures the peak bytes that a kernel allocates, on its own thread and on worker threads, and can
// enforce a cap. Measurements nest, and several threads may have their own. A worker's allocations
// count towards every open measurement, since nothing says whom it works for.
class Meter final : private ForkAware {
 public:
  struct Options {
    std::size_t cap_bytes = kUnlimited;
    bool is_private = false;  // if set, the enclosing measurements do not count its blocks
    // Returns true if the calling thread is no worker, so that its allocations do not count.
    bool (*is_unrelated_thread)() = [] { return false; };
  };
  struct Reading {
    std::size_t peak_bytes = 0;    // the sum of the threads' peaks, however their timing overlaps
    std::size_t wanted_bytes = 0;  // the peak that the last refused request would have made
  };
  using Id = std::uint64_t;

  explicit Meter(SlowPathCount& slow_path_count) : running_(slow_path_count) { watch_forks(*this); }
  ~Meter() { stop_watching_forks(*this); }

  Id start(const Options& options);
  Reading stop(Id id) noexcept;

  bool is_running() const { return running_.is_on(); }
  // Throws OutOfMemory if allocating `bytes` on the calling thread would exceed a cap.
  void admit(std::size_t bytes);
  void count_allocation(void* block, std::size_t bytes) noexcept;
  void count_free(void* block) noexcept;

 private:
  struct Usage {
    std::size_t live = 0, peak = 0;
  };
  struct Measurement {
    Id id;
    Options options;
    std::thread::id owner = std::this_thread::get_id();
    int hidden_by = 0;  // how many private ones are open inside it
    Reading reading = {};
    std::unordered_map<std::thread::id, Usage> threads = {};
    std::unordered_map<void*, std::pair<Usage*, std::size_t>> blocks = {};

    bool counts(std::thread::id thread) const {
      return hidden_by == 0 && (thread == owner || !options.is_unrelated_thread());
    }
  };

  void hide_outer(const Measurement& inner, int change);

  void before_fork() noexcept override { mutex_.lock(); }
  void after_fork_in_parent() noexcept override { mutex_.unlock(); }
  void after_fork_in_child() noexcept override;

  SlowPathFlag running_;
  std::mutex mutex_;
  std::list<Measurement> open_;
  Id last_id_ = 0;
};

}  // namespace memstow

#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "alloc/heap/heap.h"
#include "step/origins.h"

namespace memstow::step {

// Records a whole run for the report, in bounded memory. It keeps the blocks around the peak that
// are large or marked, and samples of memory use throughout. Tags and marks are numbers whose
// meaning only the caller knows.
class History final : private ForkAware {
 public:
  // A block's lifetime, on a clock that counts large blocks' allocations and kept blocks' frees.
  struct Block {
    std::size_t size;
    std::uint64_t lower, upper;
    std::uint32_t origin;
    // The tags at its allocation and its free, and the mark that it has been given.
    std::uint64_t born = 0;
    std::optional<std::uint64_t> died = {};
    std::uint32_t mark = 0;
    bool is_adopted = false;
  };
  struct Sample {
    double seconds;
    std::size_t live_bytes;  // the most since the sample before
    std::size_t reserved_bytes, resident_bytes;
  };
  struct Summary {
    std::vector<Block> blocks;  // cut to the time around the peak
    bool is_whole;
    std::vector<std::string> origins;
    std::vector<Sample> samples;
    std::optional<std::size_t> refused;  // its position in `blocks`
  };

  // `read_stats` supplies the figures of each sample.
  History(Heap& heap, std::function<AllocatorStats()> read_stats)
      : heap_(heap), read_stats_(std::move(read_stats)), running_(heap.slow_path_count()) {
    watch_forks(*this);
  }
  ~History() { stop_watching_forks(*this); }

  // Starts recording, and may be called only once. It keeps `reach` events on either side of the
  // peak.
  void start(OriginReader read_origin, std::uint64_t reach = 100'000);
  // With `at_refusal`, the summary is of the time around the last refused request, and has it too.
  Summary finish(bool at_refusal = false);

  void set_tag(std::uint64_t tag) { tag_.store(tag, std::memory_order_relaxed); }
  // Gives a time of its own to something that may allocate no large block, and returns that time.
  std::uint64_t advance_clock() {
    const std::lock_guard lock(mutex_);
    return time_++;
  }
  // Returns whether one of the allocators' live blocks starts at that address.
  bool mark(void* block, std::uint32_t mark, bool replaces);
  // Counts memory that no allocator here made, until it is disowned.
  void adopt(void* address, std::size_t bytes, std::uint32_t mark);
  void disown(void* address) noexcept { count_free(address, true); }
  void count_refusal(std::size_t bytes) noexcept;

  bool is_running() const { return running_.is_on(); }
  void count_allocation(void* block, std::size_t bytes) noexcept;
  void count_free(void* block, bool only_if_adopted = false) noexcept;

 private:
  Block new_block(std::size_t bytes, const std::string& place);
  void discount(const Block& block);
  void drop_far_from_peak();
  void sample(bool is_forced);

  void before_fork() noexcept override { mutex_.lock(); }
  void after_fork_in_parent() noexcept override { mutex_.unlock(); }
  void after_fork_in_child() noexcept override;

  const Heap& heap_;
  const std::function<AllocatorStats()> read_stats_;
  SlowPathFlag running_;
  OriginReader read_origin_ = nullptr;
  std::uint64_t reach_ = 0;
  std::mutex mutex_;  // never held while calling the heap
  Origins origins_;
  std::unordered_map<void*, Block> live_;
  std::vector<Block> freed_;
  std::size_t drop_at_ = 0;
  std::optional<Block> refused_;
  std::atomic<std::uint64_t> tag_ = 0;
  std::uint64_t time_ = 0, peak_time_ = 0;
  std::size_t live_bytes_ = 0, peak_bytes_ = 0, adopted_bytes_ = 0;
  std::size_t recent_peak_bytes_ = 0;  // since the last sample, without adopted bytes
  std::vector<Sample> samples_;
  Clock::time_point start_, next_sample_;
  Clock::duration interval_ = std::chrono::milliseconds(2);
};

}  // namespace memstow::step

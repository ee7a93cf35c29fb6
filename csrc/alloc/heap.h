#pragma once

#include <pthread.h>

#include <mutex>
#include <optional>

#include "alloc/allocator.h"
#include "alloc/fork_aware.h"
#include "alloc/lopsided_fence.h"
#include "alloc/slabs.h"
#include "alloc/thread_cache.h"
#include "alloc/ticker.h"

namespace memstow {

struct HeapSettings {
  PagePolicy pages;
  // Pages idle for this long go back to the device. Empty keeps them until release().
  std::optional<Clock::duration> idle_time;
};

// The general allocator. Four zones share one pool of pages, so that a small survivor never pins
// the pages of a big block:
//
//   | small: slabs, below 64 KiB | medium: below 2 MiB | large ...  | arena: planned blocks |
//
// Destroying a heap unmaps its blocks, so it must outlive them and the threads that used it.
class Heap final : public Allocator, private ForkAware {
 public:
  explicit Heap(Device& device);
  ~Heap() override;

  void configure(const HeapSettings& settings);

  void* allocate(std::size_t bytes, std::size_t alignment = kMinAlignment) override {
    if (bytes - 1 < kSmallLimit - 1 && alignment <= kMinAlignment) {
      if (ThreadCache* cache = own_cache()) {
        const std::size_t size_class = size_class_of(bytes);
        const Busy busy(*cache);
        if (may_use_cache() && cache->count(size_class) > 0) {
          return hand_out(cache->pop(size_class), bytes, cache->tally);
        }
      }
    }
    return allocate_slowly(bytes, alignment);
  }

  bool deallocate(void* data) noexcept override {
    ThreadCache* cache = own_cache();
    const Slabs::Unit* unit = slabs_.find(data);
    if (!unit) return deallocate_extent(data);
    const SmallBlock block = unit->block_at(data);
    const std::size_t size_class = unit->size_class;
    if (cache) {
      const Busy busy(*cache);
      if (may_use_cache() && cache->has_room(size_class)) {
        cache->tally.count_free(*block.requested_bytes);
        cache->push(size_class, block);
        return true;
      }
    }
    deallocate_small_slowly(block, size_class);
    return true;
  }

  bool is_small(void* data) const noexcept { return slabs_.find(data) != nullptr; }

  // For one step at a time. Returns where its plan should start, past any block left behind.
  std::size_t open_arena();
  void close_arena();
  // Null unless that range of the arena is free and memory can be had for it.
  void* allocate_in_arena(std::size_t offset, std::size_t bytes) noexcept;

  std::size_t release() override;
  // Exact, but for peak_live_bytes when several threads allocate: it may be off by 4 MiB a thread.
  AllocatorStats stats() override;
  void reset_peak() override;

 private:
  // A thread marks its cache busy and then looks at frozen_; a freezer sets frozen_ and then looks
  // at the marks. With a fence between the two steps, at least one of them sees the other.
  struct Busy {
    explicit Busy(ThreadCache& cache) : flag(cache.busy) {
      flag.store(true, std::memory_order_relaxed);
    }
    ~Busy() { flag.store(false, std::memory_order_release); }
    std::atomic<bool>& flag;
  };
  bool may_use_cache() const {
    fence_.light();
    return !frozen_.load(std::memory_order_acquire);
  }

  static void* hand_out(SmallBlock block, std::size_t bytes, Tally& tally) {
    *block.requested_bytes = static_cast<std::uint16_t>(bytes);
    tally.count_allocation(bytes);
    return block.data;
  }
  ThreadCache* own_cache() const {
    return static_cast<ThreadCache*>(pthread_getspecific(cache_key_));
  }
  void* allocate_slowly(std::size_t bytes, std::size_t alignment);
  void deallocate_small_slowly(SmallBlock block, std::size_t size_class) noexcept;
  bool deallocate_extent(void* data) noexcept;
  static void on_thread_exit(void* cache);

  // These need mutex_.
  ThreadCache* enter() noexcept;
  void freeze_caches() noexcept;
  void thaw_caches() noexcept { frozen_.store(false, std::memory_order_release); }
  Shortage place(std::size_t bytes, std::size_t alignment, ThreadCache* cache,
                 void*& data) noexcept;
  void shed(ThreadCache& cache, std::size_t size_class, std::size_t count) noexcept;
  void drain(ThreadCache& cache) noexcept;
  void retire(ThreadCache* cache) noexcept;
  AllocatorStats gather_stats();
  void release_all() noexcept;
  void start_ticker() noexcept;
  Clock::duration release_what_is_due();

  void before_fork() noexcept override;
  void after_fork_in_parent() noexcept override;
  void after_fork_in_child() noexcept override;

  PagePool pool_;
  Slabs slabs_;
  Zone medium_;
  Zone large_;
  const std::size_t arena_start_;
  Zone arena_;
  const std::uintptr_t base_;
  pthread_key_t cache_key_{};
  LopsidedFence fence_;
  std::atomic<bool> frozen_ = false;

  alignas(64) std::mutex mutex_;
  LinkedList<ThreadCache> caches_;
  Tally tally_;

  std::optional<Clock::duration> idle_time_;
  std::unique_ptr<Ticker> ticker_;
  // What the last tick saw, and since when it has not changed. Empty once that spell is dealt with.
  std::pair<std::uint64_t, std::size_t> last_activity_;
  std::optional<Clock::time_point> quiet_since_;
};

}  // namespace memstow

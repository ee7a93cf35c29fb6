#pragma once

#include <pthread.h>

#include <mutex>
#include <optional>

#include "alloc/allocator.h"
#include "alloc/fork_aware.h"
#include "alloc/slabs.h"
#include "alloc/thread_cache.h"
#include "alloc/ticker.h"

namespace memstow {

struct HeapSettings {
  PagePolicy pages;
  // Pages idle for this long go back to the device. Empty keeps them until release().
  std::optional<Clock::duration> idle_time;
};

// The general allocator. Three zones share one pool of pages, so that a small survivor never pins
// the pages of a big block:
//
//   | small: slabs, below 64 KiB | medium: below 2 MiB | large ...                          |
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
        const std::lock_guard lock(*cache);
        if (cache->count(size_class) > 0) {
          return hand_out(cache->pop(size_class), bytes, cache->tally);
        }
      }
    }
    return allocate_slowly(bytes, alignment);
  }

  bool deallocate(void* data) noexcept override {
    const Slabs::Slab* slab = slabs_.find(data);
    if (!slab) return deallocate_extent(data);
    const SmallBlock block = slab->block_at(data);
    if (ThreadCache* cache = own_cache()) {
      const std::lock_guard lock(*cache);
      if (cache->has_room(slab->size_class)) {
        cache->tally.count_free(*block.requested_bytes);
        cache->push(slab->size_class, block);
        return true;
      }
    }
    deallocate_small_slowly(block, slab->size_class);
    return true;
  }

  std::size_t release() override;
  // Exact, but for peak_live_bytes when several threads allocate: it may be off by 1 MiB a thread.
  AllocatorStats stats() override;
  void reset_peak() override;

 private:
  static void* hand_out(SmallBlock block, std::size_t bytes, Tally& tally) {
    // Skipping a needless store spares threads that share a slab a shared cache line.
    if (*block.requested_bytes != bytes) *block.requested_bytes = static_cast<std::uint16_t>(bytes);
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
  const std::uintptr_t base_;
  pthread_key_t cache_key_{};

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

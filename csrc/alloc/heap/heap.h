#pragma once

#include <pthread.h>

#include <mutex>
#include <optional>

#include "alloc/allocator.h"
#include "alloc/detour.h"
#include "alloc/fork_aware.h"
#include "alloc/heap/lopsided_fence.h"
#include "alloc/heap/slabs.h"
#include "alloc/heap/thread_cache.h"
#include "alloc/shared_peak.h"
#include "alloc/ticker.h"

namespace memstow {

struct HeapSettings {
  MemoryPolicy pages;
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

  void* allocate(Request request) override;
  bool deallocate(void* data) noexcept override;

  // The usual case of the two above, which calls nothing: a small block, from or to the thread's
  // own cache. They give null or false for any other, and while there is a detour. For the host
  // alone.
  void* try_allocate(std::size_t bytes) noexcept {
    ThreadCache* const cache = seated_cache();
    if (!cache) [[unlikely]]
      return nullptr;
    return take_cached<true>(*cache, bytes);
  }
  bool try_deallocate(void* data) noexcept {
    ThreadCache* const cache = seated_cache();
    const Slabs::Unit* const unit = slabs_.find(data);
    if (!cache || !unit) [[unlikely]]
      return false;
    return put_cached<true>(*cache, *unit, data);
  }

  std::size_t alignment() const { return alignment_; }
  DetourCount& detours() { return detours_; }

  bool deallocate_directly(void* data) noexcept override;
  std::size_t size_of(void* data) noexcept override;
  // Only a block of 64 KiB or more, outside the arena, that stays in its zone.
  void* resize(void* data, std::size_t bytes) noexcept override;

  bool is_small(void* data) const noexcept { return slabs_.find(data) != nullptr; }

  // For one step at a time. Returns where its plan should start, past any block left behind.
  std::size_t open_arena();
  void close_arena();
  // Null unless that range of the arena is free and memory can be had for it.
  void* allocate_in_arena(std::size_t offset, Request request) noexcept;

  std::size_t release() override;
  // Exact, but for peak_live_bytes when several threads allocate: it may be off by 4 MiB a thread.
  AllocatorStats stats() override;
  void reset_peak() override;
  LiveUsage take_usage() override;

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
  template <bool kIsSeated>
  bool may_use_cache() const {
    if constexpr (kIsSeated) {
      std::atomic_signal_fence(std::memory_order_seq_cst);
      return detours_.load(std::memory_order_acquire) == 0;
    }
    fence_.light();
    return !frozen_.is_on();
  }

  template <bool kIsSeated>
  void* take_cached(ThreadCache& cache, std::size_t bytes) noexcept {
    if (bytes - 1 >= kSmallLimit - 1) [[unlikely]]
      return nullptr;
    const std::size_t size_class = kIsSeated ? size_class_of(bytes) : class_for(bytes);
    const Busy busy(cache);
    if (!may_use_cache<kIsSeated>() || cache.is_empty(size_class)) [[unlikely]]
      return nullptr;
    return hand_out(cache.pop(size_class), bytes, cache.tally);
  }
  template <bool kIsSeated>
  bool put_cached(ThreadCache& cache, const Slabs::Unit& unit, void* data) noexcept {
    const SmallBlock block = unit.block_at(data);
    const std::size_t size_class = unit.size_class;
    const Busy busy(cache);
    if (!may_use_cache<kIsSeated>() || !cache.has_room(size_class)) [[unlikely]]
      return false;
    cache.tally.count_free(*block.requested_bytes);
    cache.push(size_class, block);
    return true;
  }

  // A thread finds its cache at a seat picked by its thread pointer, which saves a call into the C
  // library. It has none if another sits there.
  struct Seat {
    std::atomic<void*> thread = nullptr;
    ThreadCache* cache = nullptr;
  };
  static constexpr std::size_t kSeats = 512;
  Seat& own_seat() {
    return seats_[(reinterpret_cast<std::uintptr_t>(__builtin_thread_pointer()) >> 12) % kSeats];
  }
  ThreadCache* seated_cache() {
    const Seat& seat = own_seat();
    const bool is_ours = seat.thread.load(std::memory_order_relaxed) == __builtin_thread_pointer();
    return is_ours ? seat.cache : nullptr;
  }

  // A multiple of the alignment falls in a class whose size is one too.
  std::size_t class_for(std::size_t bytes) const {
    return size_class_of(((bytes - 1) | (alignment_ - 1)) + 1);
  }
  static void* hand_out(SmallBlock block, std::size_t bytes, Tally& tally) {
    *block.requested_bytes = static_cast<std::uint16_t>(bytes);
    tally.count_allocation(bytes);
    return block.data;
  }
  ThreadCache* own_cache() const {
    return static_cast<ThreadCache*>(pthread_getspecific(cache_key_));
  }
  void* allocate_slowly(Request request);
  void* finish(Request request, void* data, std::unique_lock<std::mutex> lock) noexcept;
  std::size_t offset_of(void* data) const { return reinterpret_cast<std::uintptr_t>(data) - base_; }
  Zone& zone_at(std::size_t offset);
  Zone& zone_for(std::size_t bytes) { return bytes < kPageBytes ? medium_ : large_; }
  void deallocate_small_slowly(SmallBlock block, std::size_t size_class) noexcept;
  bool deallocate_extent(void* data) noexcept;
  static void on_thread_exit(void* cache);

  // These need mutex_.
  ThreadCache* enter() noexcept;
  void freeze_caches() noexcept;
  void thaw_caches() noexcept { frozen_.set(false); }
  Shortage place(Request request, ThreadCache* cache, void*& data) noexcept;
  void shed(ThreadCache& cache, std::size_t size_class, std::size_t count) noexcept;
  void drain(ThreadCache& cache) noexcept;
  void retire(ThreadCache* cache) noexcept;
  AllocatorStats gather_stats();
  // Starts the running peak again from the live bytes, and returns what it was.
  std::size_t restart_peak();
  void release_all() noexcept;
  void start_ticker() noexcept;
  Clock::duration release_what_is_due();

  void before_fork() noexcept override;
  void after_fork_in_parent() noexcept override;
  void after_fork_in_child() noexcept override;

  Device& device_;
  const std::size_t alignment_;
  PagePool pool_;
  Slabs slabs_;
  Zone medium_;
  Zone large_;
  const std::size_t arena_start_;
  Zone arena_;
  const std::uintptr_t base_;
  pthread_key_t cache_key_{};
  LopsidedFence fence_;
  DetourCount detours_ = 0;
  Detour frozen_{detours_}, lacks_free_fence_{detours_};
  std::array<Seat, kSeats> seats_;

  alignas(64) std::mutex mutex_;
  LinkedList<ThreadCache> caches_;
  Tally tally_;
  SharedPeak live_peak_;
  Clock::time_point arena_opened_at_;

  std::optional<Clock::duration> idle_time_;
  std::unique_ptr<Ticker> ticker_;
  // What the last tick saw, and since when it has not changed. Empty once that spell is dealt with.
  std::pair<std::uint64_t, std::size_t> last_activity_;
  std::optional<Clock::time_point> quiet_since_;
};

}  // namespace memstow

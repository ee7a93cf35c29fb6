#pragma once

#include <pthread.h>

#include <mutex>
#include <optional>

#include "alloc/allocator.h"
#include "alloc/fork_aware.h"
#include "alloc/heap/asymmetric_fence.h"
#include "alloc/heap/slabs.h"
#include "alloc/heap/thread_cache.h"
#include "alloc/shared_peak.h"
#include "alloc/slow_path_flag.h"
#include "alloc/ticker.h"

namespace memstow {

struct HeapSettings {
  MemoryPolicy pages;
  // Pages idle for this long go back to the device. Empty keeps them until release().
  std::optional<Clock::duration> idle_time;
};

// The general-purpose allocator. It divides one address range into four zones by block size, so
// that a long-lived small block never pins the pages of a large one. The zones share one pool of
// pages.
//
//   | small: slabs, below 64 KiB | medium: below 2 MiB | large ...  | arena: planned blocks |
//
// On a device with streams, each lane has addresses of its own in every zone. The slabs belong to
// the first lane, and the small blocks of the others go to the medium zone.
//
// Destroying a heap unmaps its blocks, so it must outlive them and the threads that used it.
class Heap final : public Allocator, private ForkAware {
 public:
  // The most lanes whose blocks can be planned.
  static constexpr std::size_t kArenaLanes = 9;

  explicit Heap(Device& device);
  ~Heap() override;

  void configure(const HeapSettings& settings);

  void* allocate(Request request) override;
  bool deallocate(void* data) noexcept override;

  // The fast path of allocate() and deallocate(), for host memory only. It moves a small block from
  // or to the thread's own cache, and makes no function call. It returns null or false for any
  // other block, and while a SlowPathFlag is on.
  void* try_allocate(std::size_t bytes) noexcept {
    ThreadCache* const cache = lookup_cache();
    if (!cache) [[unlikely]]
      return nullptr;
    if (bytes - 1 >= kSmallLimit - 1) [[unlikely]]
      return nullptr;
    return take_cached<true>(*cache, size_class_of(bytes), bytes);
  }
  // The same for a block of 1 to kMaxTinyBytes bytes, which is aligned only to kTinyAlignment.
  void* try_allocate_tiny(std::size_t bytes) noexcept {
    ThreadCache* const cache = lookup_cache();
    return cache ? take_cached<true>(*cache, tiny_class_of(bytes), bytes) : nullptr;
  }
  bool try_deallocate(void* data) noexcept {
    ThreadCache* const cache = lookup_cache();
    const Slabs::Unit* const unit = slabs_.find(data);
    if (!cache || !unit) [[unlikely]]
      return false;
    return put_cached<true>(*cache, *unit, data);
  }

  std::size_t alignment() const { return alignment_; }
  SlowPathCount& slow_path_count() { return slow_path_count_; }

  bool deallocate_directly(void* data) noexcept override;
  std::size_t size_of(void* data) noexcept override;
  // Like size_of(), but slower and safe for any address. Returns 0 unless a live block starts
  // there.
  std::size_t checked_size_of(void* data) noexcept;
  // Resizes only a block of 64 KiB or more that is outside the arena and stays in its zone.
  void* resize(void* data, std::size_t bytes) noexcept override;

  bool covers(void* address) const noexcept { return offset_of(address) < arena_end_; }
  bool is_small(void* data) const noexcept { return slabs_.find(data) != nullptr; }

  // Gives the arena to one step. Its plan will start above any block that an earlier step left.
  void open_arena();
  void close_arena();
  // Allocates at a planned offset in the part of the arena that the request's lane has. Returns
  // null if that range is in use, or memory is short.
  void* allocate_in_arena(std::size_t offset, Request request) noexcept;
  // Whether a tenth of a large block has never been written, and so takes no memory.
  bool is_partly_unwritten(void* data) noexcept;

  // Gives some whole system pages of a block to the pager, which maps what it likes there. They no
  // longer count as live or reserved, and must be anonymous memory again when the block is freed.
  // A block of Use::kInFile starts with all such pages lent.
  void lend(void* data, std::size_t bytes) noexcept;
  // Counts memory that the pager holds as live and reserved, or with a negative figure no longer.
  void count_outside(std::int64_t bytes) noexcept;
  // Releases idle pages until they take no more than `bytes`.
  void keep_idle_within(std::size_t bytes) noexcept;
  std::size_t reserved_bytes();
  // The live and idle bytes. `is_exact` leaves out those that take no memory yet, which is slow.
  std::size_t touched_bytes(bool is_exact);
  // How much more the heap's own limit allows.
  std::size_t growth_allowed();

  std::size_t release() override;
  // The counters are exact, except that peak_live_bytes may be off by 4 MiB for each thread when
  // several threads allocate.
  AllocatorStats stats() override;
  void reset_peak() override;
  LiveUsage take_usage() override;
  // Quick, since it stops no other thread. So it leaves out their latest small blocks.
  std::size_t live_bytes();

 private:
  // Marks a thread's cache as in use for one operation. The owner sets `busy` and then reads
  // frozen_, while freeze_caches() sets frozen_ and then reads `busy`. With a fence between the two
  // steps, at least one of them sees the other.
  struct Busy {
    explicit Busy(ThreadCache& cache) : flag(cache.busy) {
      flag.store(true, std::memory_order_relaxed);
    }
    ~Busy() { flag.store(false, std::memory_order_release); }
    std::atomic<bool>& flag;
  };
  // Whether the caches are not frozen. The fast path can skip the fence, because a SlowPathFlag is
  // on whenever the light fence would need an instruction.
  template <bool kIsFastPath>
  bool may_use_cache() const {
    if constexpr (kIsFastPath) {
      std::atomic_signal_fence(std::memory_order_seq_cst);
      return slow_path_count_.load(std::memory_order_acquire) == 0;
    }
    fence_.light();
    return !frozen_.is_on();
  }

  template <bool kIsFastPath>
  void* take_cached(ThreadCache& cache, std::size_t size_class, std::size_t bytes) noexcept {
    const Busy busy(cache);
    if (!may_use_cache<kIsFastPath>() || cache.is_empty(size_class)) [[unlikely]]
      return nullptr;
    return hand_out(cache.pop(size_class), bytes, cache.tally);
  }
  template <bool kIsFastPath>
  bool put_cached(ThreadCache& cache, const Slabs::Unit& unit, void* data) noexcept {
    const SmallBlock block = unit.block_at(data);
    const std::size_t size_class = unit.size_class;
    const Busy busy(cache);
    if (!may_use_cache<kIsFastPath>() || !cache.has_room(size_class)) [[unlikely]]
      return false;
    cache.tally.count_free(*block.requested_bytes);
    cache.push(size_class, block);
    return true;
  }

  // An entry of a hash table from thread pointer to cache, which is faster than
  // pthread_getspecific(). A thread whose entry another thread holds never takes the fast path.
  struct LookupEntry {
    std::atomic<void*> thread = nullptr;
    ThreadCache* cache = nullptr;
  };
  static constexpr std::size_t kLookupEntries = 512;
  LookupEntry& own_lookup_entry() {
    return cache_lookup_[(reinterpret_cast<std::uintptr_t>(__builtin_thread_pointer()) >> 12) %
                         kLookupEntries];
  }
  ThreadCache* lookup_cache() {
    const LookupEntry& entry = own_lookup_entry();
    const bool is_ours = entry.thread.load(std::memory_order_relaxed) == __builtin_thread_pointer();
    return is_ours ? entry.cache : nullptr;
  }

  bool suits_slabs(Request request) const {
    return request.bytes - 1 < kSmallLimit - 1 && request.alignment <= alignment_ &&
           request.lane <= kFirstLane;
  }
  // The size class for a request after rounding up to the device's alignment. The class's size is
  // then a multiple of that alignment too.
  std::size_t class_for(Request request) const {
    const bool is_tiny = request.use == Use::kDense && request.alignment == kTinyAlignment;
    if (is_tiny && request.bytes <= kMaxTinyBytes && alignment_ == kMinAlignment)
      return tiny_class_of(request.bytes);
    return size_class_of(((request.bytes - 1) | (alignment_ - 1)) + 1);
  }
  // Records a small block's requested size, counts it, and returns its address.
  static void* hand_out(SmallBlock block, std::size_t bytes, Tally& tally) {
    *block.requested_bytes = static_cast<std::uint16_t>(bytes);
    tally.count_allocation(bytes);
    return block.data;
  }
  ThreadCache* own_cache() const {
    return static_cast<ThreadCache*>(pthread_getspecific(cache_key_));
  }
  void* allocate_slowly(Request request);
  void* zero_if_requested(Request request, void* data, std::unique_lock<std::mutex> lock) noexcept;
  std::size_t offset_of(void* data) const { return reinterpret_cast<std::uintptr_t>(data) - base_; }
  Zone& zone_at(std::size_t offset);
  Zone& zone_for(std::size_t bytes) { return bytes < kPageBytes ? medium_ : large_; }
  void deallocate_small_slowly(SmallBlock block, std::size_t size_class) noexcept;
  bool deallocate_extent(void* data) noexcept;
  static void on_thread_exit(void* cache);

  // These need mutex_.
  ThreadCache* prepare_thread() noexcept;
  void freeze_caches() noexcept;
  void unfreeze_caches() noexcept { frozen_.set(false); }
  Shortage place(Request request, ThreadCache* cache, void*& data) noexcept;
  void sweep_slabs(ThreadCache* cache, std::size_t wanted_bytes) noexcept;
  Run arena_part(Lane lane) noexcept;
  void merge_tally(ThreadCache& cache) noexcept { tally_.append(std::exchange(cache.tally, {})); }
  void flush(ThreadCache& cache, std::size_t size_class, std::size_t count) noexcept;
  void flush_all(ThreadCache& cache) noexcept;
  void destroy_cache(ThreadCache* cache) noexcept;
  AllocatorStats gather_stats();
  // Starts the running peak again from the live bytes, and returns what it was.
  std::size_t restart_peak();
  void release_all() noexcept;
  void start_ticker() noexcept;
  Clock::duration release_expired();

  void before_fork() noexcept override;
  void after_fork_in_parent() noexcept override;
  void after_fork_in_child() noexcept override;

  Device& device_;
  const std::size_t alignment_;
  PagePool pool_;
  const std::size_t section_bytes_;
  Slabs slabs_;
  Zone medium_;
  Zone large_;
  const std::size_t arena_end_;
  Zone arena_;
  const std::uintptr_t base_;
  pthread_key_t cache_key_{};
  AsymmetricFence fence_;
  SlowPathCount slow_path_count_ = 0;
  SlowPathFlag frozen_{slow_path_count_}, needs_full_fence_{slow_path_count_};
  std::array<LookupEntry, kLookupEntries> cache_lookup_;

  alignas(64) std::mutex mutex_;
  LinkedList<ThreadCache> caches_;
  Tally tally_;
  bool has_lent_ = false;
  SharedPeak live_peak_;
  Clock::time_point arena_opened_at_;
  std::size_t arena_clearance_ = 0;
  // The lanes that have a part of the arena, in the order in which they asked.
  std::array<Lane, kArenaLanes> arena_lanes_{};

  std::optional<Clock::duration> idle_time_;
  std::unique_ptr<Ticker> ticker_;
  // The allocation count and live bytes at the last tick, and when they last changed. quiet_since_
  // is empty once everything has been released for this quiet period.
  std::pair<std::uint64_t, std::size_t> last_activity_;
  std::optional<Clock::time_point> quiet_since_;
};

}  // namespace memstow

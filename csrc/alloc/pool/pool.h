#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "alloc/allocator.h"
#include "alloc/fork_aware.h"
#include "alloc/shared_peak.h"
#include "alloc/ticker.h"
#include "util/linked_list.h"

namespace memstow {

// The kinds of allocator: the heap, and three pools that differ in how they round and cache.
enum class Kind : std::uint8_t { kHeap, kNaive, kPooled, kRounded };

struct PoolSettings {
  MemoryPolicy memory;
  // Blocks cached for this long go back to the device. Empty keeps them.
  std::optional<Clock::duration> idle_time;
  std::size_t page_bytes = 4 * KiB;
  std::size_t large_bytes = 2 * MiB;    // pooled: sizes above this round up to its multiples
  std::size_t cutoff_bytes = 16 * MiB;  // rounded: powers of two up to this, then its multiples
  double reserve_share = 0.05;  // a miss that leaves less than this share free empties the cache
  std::optional<std::size_t> most_cached_bytes;  // empty follows the peak of bytes in use
};

// A caching allocator that gets each block from the device separately. It keeps a freed block for
// the next request that rounds to the same size, and reuses the last freed first. The naive kind
// neither rounds nor caches.
//
// Destroying a pool frees its blocks, so it must outlive them.
class Pool final : public Allocator, private ForkAware {
 public:
  Pool(Device& device, Kind kind);
  ~Pool() override;

  void configure(const PoolSettings& settings);

  void* allocate(Request request) override;
  bool deallocate(void* block) noexcept override { return give_back(block, kind_ != Kind::kNaive); }
  bool deallocate_directly(void* block) noexcept override { return give_back(block, false); }
  std::size_t size_of(void* block) noexcept override;
  void* resize(void* block, std::size_t bytes) noexcept override;
  std::size_t release() override;
  AllocatorStats stats() override;
  void reset_peak() override;
  LiveUsage take_usage() override;

 private:
  struct Entry;
  struct Link {
    Link* previous;
    Link* next;
    Entry* entry;
  };
  // The cached blocks of one lane, size and alignment. A bucket exists as long as any such block
  // does, live or cached, so that freeing never allocates.
  struct Bucket {
    LinkedList<Link> cached;
    std::size_t blocks = 0;
  };
  struct Shape {
    Lane lane;
    std::size_t size, alignment;
    auto operator<=>(const Shape&) const = default;
  };
  using Buckets = std::map<Shape, Bucket>;
  struct Entry {
    void* data;
    std::size_t requested_bytes;  // 0 while cached
    Buckets::iterator bucket;
    Link in_bucket, by_age;
    Clock::time_point cached_since;
    bool seen_resident;  // all of it is known to be resident

    std::size_t size() const { return bucket->first.size; }
  };

  bool give_back(void* block, bool may_cache) noexcept;

  // These need mutex_.
  std::size_t rounded(std::size_t bytes) const;
  Entry* find_live(void* block);
  Entry* take_cached(Shape shape);
  Entry& take_fresh(Request request, std::size_t size);
  Shortage try_fresh(Shape shape, Entry*& entry);
  Shortage check_limit(std::size_t growth);
  Entry* remap(Entry& entry, std::size_t size);
  std::size_t headroom(std::size_t wanted_bytes);
  std::size_t effective_limit();
  std::size_t most_cached_bytes() const;
  void remove_from_bucket(Buckets::iterator bucket) noexcept;
  void uncache(Entry& entry) noexcept;
  void discard(Entry& entry) noexcept;
  void shrink_cache_to(std::size_t bytes) noexcept;
  void start_ticker() noexcept;
  Clock::duration release_expired();

  void before_fork() noexcept override { mutex_.lock(); }
  void after_fork_in_parent() noexcept override { mutex_.unlock(); }
  void after_fork_in_child() noexcept override;

  Device& device_;
  const Kind kind_;
  // Whether the pool has ever had a block. If not, it rejects a pointer without taking the lock.
  std::atomic<bool> is_used_ = false;

  std::mutex mutex_;
  PoolSettings settings_;
  std::unordered_map<void*, Entry> entries_;
  Buckets buckets_;
  LinkedList<Link> by_age_;  // the cached blocks, oldest first
  AllocatorStats stats_;
  SharedPeak live_peak_;
  std::size_t cached_bytes_ = 0;
  std::size_t most_in_use_bytes_ = 0;  // rounded, since the last release()
  std::size_t device_bytes_ = 0;
  std::unique_ptr<Ticker> ticker_;
};

}  // namespace memstow

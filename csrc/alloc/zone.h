#pragma once

#include "alloc/extents.h"
#include "alloc/page_pool.h"

namespace memstow {

// A part of the pool's addresses, given to blocks of like size. Not thread-safe.
class Zone {
 public:
  Zone(PagePool& pool, Run offsets, std::size_t unit) : pool_(pool), extents_(offsets, unit) {}

  // Safe without a lock.
  bool covers(std::size_t offset) const { return extents_.covers(offset); }

  struct Placement {
    Shortage shortage;
    std::size_t offset = 0;
  };

  Placement take(std::size_t bytes, std::size_t alignment) noexcept {
    return back([&] { return extents_.take(bytes, alignment); }, Use::kOnce);
  }
  Placement take_at(std::size_t offset, std::size_t bytes) noexcept {
    return back([&] { return extents_.take_at(offset, bytes); }, Use::kPlanned);
  }
  std::size_t top() const { return extents_.top(); }

  // The bytes that were requested, or 0 if no block starts at `offset`.
  std::size_t give_back(std::size_t offset) noexcept {
    const auto returned = extents_.give_back(offset);
    if (!returned) return 0;
    pool_.relinquish(returned->extent);
    return returned->requested_bytes;
  }

  // Returns the holes between blocks that are worth a system call.
  void trim() noexcept {
    extents_.for_each_free(64 * KiB, [&](Run hole) { pool_.trim(hole); });
  }

 private:
  template <typename Take>
  Placement back(Take take, Use use) noexcept {
    std::optional<Run> block;
    Shortage shortage = Shortage::kDevice;
    try {
      block = take();
      if (block) shortage = pool_.acquire(*block, use);
    } catch (const std::bad_alloc&) {
      // No memory for bookkeeping is a shortage like any other.
    }
    if (shortage == Shortage::kNone) return {shortage, block->first};
    if (block) extents_.give_back(block->first);
    return {shortage};
  }

  PagePool& pool_;
  Extents extents_;
};

}  // namespace memstow

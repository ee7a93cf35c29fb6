#pragma once

#include "alloc/heap/extents.h"
#include "alloc/pages/page_pool.h"

namespace memstow {

// A part of the heap's addresses that holds blocks of similar size. Extents chooses each block's
// offset, and the PagePool gives it memory. Not thread-safe.
class Zone {
 public:
  Zone(PagePool& pool, Run offsets, std::size_t unit) : pool_(pool), extents_(offsets, unit) {}

  // Safe without a lock.
  bool covers(std::size_t offset) const { return extents_.covers(offset); }

  struct Placement {
    Shortage shortage;
    std::size_t offset = 0;
  };

  Placement take(Request request) noexcept {
    return back([&] { return extents_.take(request.bytes, request.alignment, request.lane); },
                request.use);
  }
  Placement take_at(std::size_t offset, std::size_t bytes) noexcept {
    return back([&] { return extents_.take_at(offset, bytes); }, Use::kPlanned);
  }
  std::size_t top() const { return extents_.top(); }
  void unclaim() noexcept { extents_.unclaim(); }

  // These two return the block's requested bytes, or 0 if no block starts at `offset`.
  std::size_t size_at(std::size_t offset) const noexcept {
    const auto taken = extents_.find(offset);
    return taken ? taken->requested_bytes : 0;
  }
  std::size_t give_back(std::size_t offset) noexcept {
    const auto returned = extents_.give_back(offset);
    if (!returned) return 0;
    pool_.give_back(returned->extent);
    return returned->requested_bytes;
  }

  bool resize(std::size_t offset, std::size_t bytes) noexcept try {
    const std::optional<Run> resized = extents_.resized(offset, bytes);
    if (!resized) return false;
    const Run block = extents_.find(offset)->extent;
    // The step that can fail goes first: pages when growing, bookkeeping when shrinking.
    if (resized->end <= block.end) extents_.resize(offset, bytes);
    if (pool_.resize(block, *resized) != Shortage::kNone) return false;
    if (resized->end > block.end) extents_.resize(offset, bytes);
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }

  // Releases the memory of those holes between blocks that are large enough to be worth a system
  // call.
  void trim() noexcept {
    extents_.for_each_free(64 * KiB, [&](Run hole) { pool_.trim(hole); });
  }

 private:
  // Gets an extent from `take`, and puts memory behind it. On failure the extent is given back.
  template <typename Take>
  Placement back(Take take, Use use) noexcept {
    std::optional<Run> block;
    Shortage shortage = Shortage::kDevice;
    try {
      block = take();
      if (block) shortage = pool_.acquire(*block, use);
    } catch (const std::bad_alloc&) {
      // Failing to allocate the bookkeeping counts as running out of memory.
    }
    if (shortage == Shortage::kNone) return {shortage, block->first};
    if (block) extents_.give_back(block->first);
    return {shortage};
  }

  PagePool& pool_;
  Extents extents_;
};

}  // namespace memstow

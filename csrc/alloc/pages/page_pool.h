#pragma once

#include <optional>

#include "alloc/pages/host/lazy_blocks.h"
#include "alloc/pages/page_table.h"

namespace memstow {

// Gives memory to the pages that a heap's blocks use, within the limit, and releases idle pages.
// Blocks are given as byte offsets from base(). Not thread-safe.
//
// When a block needs memory and some page is idle, the idle page's memory moves to the block. So a
// hole between blocks costs only addresses, and reserved bytes follow the peak of used pages.
// placement_policy.h has the exceptions.
//
//   before   | A | idle | idle | B |  -  |  -  |  -  |     C needs three pages
//   after    | A |  -   |  -   | B |  C  |  C  |  C  |     two moved, one is fresh
class PagePool {
 public:
  PagePool(Device& device, std::size_t address_bytes);

  std::uintptr_t base() const { return table_.range().base(); }
  std::size_t address_bytes() const { return table_.range().page_count() * kPageBytes; }
  const MemoryPolicy& policy() const { return policy_; }
  void set_policy(const MemoryPolicy& policy);

  // Puts memory behind a new block. May throw std::bad_alloc. On any failure nothing is held.
  Shortage acquire(Run block, Use use = Use::kOnce);
  // Undoes acquire(). The block's pages mostly keep their memory, and become idle.
  void give_back(Run block) noexcept;
  // Resizes a block that keeps its start and its contents. Only growth can fail, as acquire() does.
  Shortage resize(Run block, Run resized);
  // Returns the longest part of a newly acquired block that is known to hold zeros. The caller
  // zeroes the rest through the device.
  Run prepare_zeroing(Run block) noexcept;

  bool is_partly_unwritten(Run block) noexcept;

  // Lent units count as trimmed, so the page that has them is unmapped once its blocks are gone.
  void lend(Run bytes) noexcept;
  std::size_t lent_bytes(Run block) const;
  void count_outside(std::int64_t bytes) noexcept;

  // In a steady state, blocks follow a plan and so return to the same addresses on every step.
  void begin_steady_state(Clock::time_point since) { steady_since_ = since; }
  void end_steady_state() { steady_since_.reset(); }

  // Unmaps the pages that have been idle since `cutoff` or longer.
  void release_idle(Clock::time_point cutoff = Clock::time_point::max()) noexcept;
  void keep_idle_within(std::size_t bytes) noexcept {
    table_.evict_idle(subtract_or_zero(table_.idle_pages(), bytes / kPageBytes));
  }
  // Unmaps the idle pages that `bytes` overlap.
  void release_idle_at(Run bytes) noexcept;
  // Releases the parts of a hole that share a page with a block.
  void trim(Run hole) noexcept;

  std::size_t reserved_bytes() const { return table_.reserved_bytes() + outside_bytes_; }
  std::size_t untouched_bytes();
  std::size_t idle_bytes() const { return table_.idle_pages() * kPageBytes; }
  void add_stats(AllocatorStats& stats) const;
  void reset_peak() { peak_reserved_bytes_ = reserved_bytes(); }
  // The most bytes that may be reserved now, given the limit and the device's headroom.
  std::size_t effective_limit();

  void before_fork() noexcept;
  void after_fork_in_parent() noexcept;
  void after_fork_in_child() noexcept;

 private:
  bool is_limited() const { return policy_.heed_headroom || policy_.limit_bytes != kUnlimited; }
  Shortage check_limit(Run block);
  std::size_t headroom(std::size_t wanted_bytes);
  Shortage acquire_addresses(Run block);
  bool is_ready(Run pages) const;
  bool back(Run block, Use use);
  bool fill_start_of(Run gap, Use use);
  std::size_t room_to_avoid_waiting();
  bool grow(Run pages, MapAs mode);

  Device& device_;
  MemoryPolicy policy_;
  PageTable table_;
  std::size_t peak_reserved_bytes_ = 0, outside_bytes_ = 0;
  std::optional<Clock::time_point> steady_since_;
  LazyBlocks lazy_blocks_;
};

}  // namespace memstow

#pragma once

#include <bitset>
#include <memory>
#include <optional>
#include <vector>

#include "alloc/allocator.h"
#include "alloc/pages/host/write_forecast.h"
#include "device/device.h"
#include "util/linked_list.h"
#include "util/sparse_table.h"

namespace memstow {

// Keeps memory behind the pages that blocks use, and as little else as it can. Not thread-safe.
//
// No page gets fresh memory while another is idle: the idle one's memory moves there. So holes
// between blocks cost addresses alone, and reserved bytes never pass the peak of used pages.
//
//   before   | A | idle | idle | B |  -  |  -  |  -  |     C needs three pages
//   after    | A |  -   |  -   | B |  C  |  C  |  C  |     two moved, one is fresh
class PagePool {
 public:
  PagePool(Device& device, std::size_t address_bytes);

  std::uintptr_t base() const { return range_->base(); }
  std::size_t address_bytes() const { return range_->page_count() * kPageBytes; }
  const MemoryPolicy& policy() const { return policy_; }
  void set_policy(const MemoryPolicy& policy) { policy_ = policy; }

  // Backs the bytes of a new block. May throw std::bad_alloc. On any failure nothing is held.
  Shortage acquire(Run block, Use use = Use::kOnce);
  void relinquish(Run block) noexcept;
  // For a block that keeps its start and its contents. Only growth can fail, as acquire() does.
  Shortage resize(Run block, Run resized);
  // The longest stretch of the block just acquired that is known to hold zeros. The caller zeroes
  // the rest through the device.
  Run prepare_zeroing(Run block) noexcept;

  // Between these, blocks repeat their places, so a few more pages can end all moving.
  void begin_steady_spell(Clock::time_point since) { steady_since_ = since; }
  void end_steady_spell() { steady_since_.reset(); }

  // Unmaps the pages that have been idle since `cutoff` or longer.
  void release_idle(Clock::time_point cutoff = Clock::time_point::max()) noexcept;
  // Unmaps the idle pages that `bytes` touch.
  void release_idle_at(Run bytes) noexcept;
  // Returns the parts of `free_bytes` that share a page with a block.
  void trim(Run free_bytes) noexcept;

  std::size_t reserved_bytes() const { return backed_pages_ * kPageBytes - trimmed_bytes_; }
  void add_stats(AllocatorStats& stats) const;
  void reset_peak() { peak_reserved_bytes_ = reserved_bytes(); }
  // The most that may be reserved now.
  std::size_t effective_limit();

  // A child would share idle pages until the parent wrote to them, and then hold copies.
  void before_fork() noexcept;
  void after_fork_in_parent() noexcept;
  void after_fork_in_child() noexcept {
    end_steady_spell();
    release_idle();
  }

 private:
  struct Page {
    Page* previous;  // in the idle list
    Page* next;
    std::size_t index;
    Clock::time_point idle_since;
    std::uint32_t uses;  // blocks that touch it
    bool backed;
    bool is_fresh;       // mapped by the last acquire() that touched it
    bool fine_grained;   // backed by small system pages, though huge ones are wanted
    bool on_probation;   // fresh inside a big block, which may never be written
    bool seen_resident;  // all of it is known to count against the headroom
    std::uint32_t trimmed_units;
    std::bitset<kPageBytes / (4 * KiB)> trimmed;  // one bit for each trim unit

    bool is_idle() const { return backed && uses == 0; }
  };

  enum class Fresh { kOrdinary, kOnProbation, kHugeOnProbation };

  struct LazyBlock {
    Run pages;  // those that it has to itself
    SiteHistory* site;
    std::size_t expected_pages;
    std::size_t pages_to_write;  // when last looked at
    std::size_t grown_pages;     // grown_pages_, when room was last made for it
    int payments_left;
    std::size_t leading_pages = kUnlimited;  // written from its start, at its first peak
  };
  static constexpr std::size_t kMostLazyBlocks = 32;

  Shortage admit(Run block);
  std::size_t headroom(std::size_t wanted_bytes);
  bool back(Run block, Use use);
  std::size_t steady_slack(std::size_t wanted_pages) const;
  Run pages_to_move(std::size_t most) const;
  void move_idle_pages(Run source, std::size_t target);
  bool grow(Run pages, Fresh kind);
  bool map_fresh(Run pages, Fresh kind);
  bool promote(Run pages);
  void drop_uses(Run pages) noexcept;
  Run units_touched(std::size_t page, Run bytes) const;
  void untrim(std::size_t page, Run units) noexcept;
  void unmap(Run pages) noexcept;
  void forget(Run pages) noexcept;
  Run idle_run_from(const Page* oldest, Clock::time_point cutoff) const;
  void unmap_idle(Run pages) noexcept;
  void shed_idle(std::size_t count) noexcept;

  // In lazy_blocks.cpp.
  bool back_lazily(Run interior);
  void make_room_for_late_writes() noexcept;
  std::optional<LazyBlock> unwatch(Run interior) noexcept;
  void learn_from_freed(Run interior) noexcept;
  std::size_t written_pages(Run pages) noexcept;
  std::size_t leading_written_pages(Run pages) noexcept;
  bool is_written(std::size_t page) noexcept;

  Device& device_;
  std::unique_ptr<AddressRange> range_;
  const std::size_t trim_unit_;
  MemoryPolicy policy_;
  SparseTable<Page, 128> pages_;
  LinkedList<Page> idle_;  // oldest first
  std::size_t idle_pages_ = 0;
  std::size_t backed_pages_ = 0;
  std::size_t trimmed_bytes_ = 0;
  std::size_t peak_reserved_bytes_ = 0;
  std::uint64_t device_calls_ = 0;
  std::uint64_t page_moves_ = 0;
  std::size_t peak_used_pages_ = 0;  // of those that are still backed
  std::optional<Clock::time_point> steady_since_;

  WriteForecast forecast_;
  std::vector<LazyBlock> lazy_blocks_;
  std::size_t mark_pages_ = 0;   // the most that were backed since idle pages were last released
  std::size_t grown_pages_ = 0;  // all that were ever added for want of an idle one
  std::size_t shed_pages_ = 0;   // given up for lazy blocks, and not yet taken again
};

}  // namespace memstow

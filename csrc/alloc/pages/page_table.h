#pragma once

#include <bitset>
#include <memory>

#include "alloc/allocator.h"
#include "device/device.h"
#include "util/linked_list.h"
#include "util/sparse_table.h"

namespace memstow {

// The state of one 2 MiB page of addresses. A page is "backed" while it has memory, and "idle"
// while it is backed but no block uses it.
struct Page {
  Page* previous;  // in the idle list
  Page* next;
  std::size_t index;
  Clock::time_point idle_since;
  std::uint32_t uses;  // the number of blocks that overlap it
  bool backed;
  bool is_fresh;  // newly mapped for the last block that took it, so it holds zeros

  // The rest matters only for host memory.
  bool has_small_pages;  // backed by small system pages, though huge ones are wanted
  bool maybe_untouched;  // its block may never write it, so it may not be resident
  bool seen_resident;    // all of it is known to be resident
  std::uint32_t trimmed_units;
  std::bitset<kPageBytes / (4 * KiB)> trimmed;  // one bit for each trim unit

  bool is_idle() const { return backed && uses == 0; }
};

// How to map fresh memory. Pages that may stay untouched normally get small system pages, because
// writing one byte of a huge page makes all 2 MiB of it resident.
enum class MapAs { kOrdinary, kMaybeUntouched, kHugeMaybeUntouched };

// The pages that a range of bytes overlaps.
inline Run pages_overlapping(Run bytes) {
  return {bytes.first / kPageBytes, round_up(bytes.end, kPageBytes) / kPageBytes};
}

// Maps, moves and unmaps the pages of an address range, and records the state of each. It decides
// nothing: PagePool and its helpers choose which pages. Not thread-safe.
class PageTable {
 public:
  explicit PageTable(std::unique_ptr<AddressRange> range);

  AddressRange& range() const { return *range_; }
  Page& operator[](std::size_t index) const { return pages_[index]; }
  // Null if no block has ever been near that page.
  Page* find(std::size_t index) const { return pages_.find(index); }
  // Calls visit(first, end) for each stretch of pages that have an entry.
  template <typename Visit>
  void for_each_chunk(Visit visit) const {
    pages_.for_each_chunk(visit);
  }
  // Creates the entries of `pages`. May throw std::bad_alloc.
  void prepare(Run pages) { pages_.prepare(pages.first, pages.end); }

  void set_wants_huge_pages(bool wanted) { wants_huge_pages_ = wanted; }
  // Whether huge pages are both wanted and available.
  bool uses_huge_pages() const { return wants_huge_pages_ && range_->offers_huge_pages(); }

  // These count one block more or fewer on each page, and keep the idle list up to date.
  void add_uses(Run pages) noexcept;
  void drop_uses(Run pages) noexcept;

  // The page that has been idle longest. Null if none is idle.
  const Page* oldest_idle() const { return idle_.front(); }
  // The idle pages from `first` on that are neighbours both in the idle list and in address, and
  // that became idle no later than `cutoff`. One device call can handle such a run.
  Run idle_run_from(const Page* first, Clock::time_point cutoff = Clock::time_point::max()) const;
  // The run of at most `max_pages` that ends at the page freed last. Some page must be idle.
  Run newest_idle_run(std::size_t max_pages) const;

  // Gives new memory to pages that have none. False on failure.
  bool map_fresh(Run pages, MapAs mode);
  // Replaces the memory of backed pages, and so loses their contents. On failure they have none.
  bool remap_fresh(Run pages);
  // Moves the memory of idle pages to the unbacked pages from `target` on. If the device fails,
  // both end up unbacked.
  void move_idle(Run source, std::size_t target);
  // Unmaps pages that are not in the idle list.
  void unmap(Run pages) noexcept;
  void unmap_idle(Run pages) noexcept;
  // Unmaps up to `count` idle pages, oldest first.
  void evict_idle(std::size_t count) noexcept;

  // Returns some units of a used page to the system. See host/trimming.h.
  std::size_t trim_unit() const { return trim_unit_; }
  void trim(std::size_t index, Run units) noexcept;
  void mark_trimmed(std::size_t index, Run units) noexcept;
  // Counts trimmed units as reserved again. The system refills them when they are touched.
  void untrim(std::size_t index, Run units) noexcept;

  std::size_t backed_pages() const { return backed_pages_; }
  std::size_t idle_pages() const { return idle_pages_; }
  // How many of `pages` are backed.
  std::size_t count_backed(Run pages) const;
  std::size_t reserved_bytes() const { return backed_pages_ * kPageBytes - trimmed_bytes_; }
  // The most pages that were in use at once, but never more than are still backed.
  std::size_t peak_used_pages() const { return peak_used_pages_; }
  void update_peak_used_pages(std::size_t left_out) {
    peak_used_pages_ =
        std::max(peak_used_pages_, subtract_or_zero(backed_pages_, idle_pages_ + left_out));
  }
  std::uint64_t device_calls() const { return device_calls_; }
  std::uint64_t page_moves() const { return page_moves_; }

 private:
  void remove_from_idle(Run pages) noexcept;
  void mark_unbacked(Run pages) noexcept;

  std::unique_ptr<AddressRange> range_;
  const std::size_t trim_unit_;
  bool wants_huge_pages_ = MemoryPolicy().huge_pages;
  SparseTable<Page, 128> pages_;
  LinkedList<Page> idle_;  // oldest first
  std::size_t idle_pages_ = 0;
  std::size_t backed_pages_ = 0;
  std::size_t peak_used_pages_ = 0;
  std::size_t trimmed_bytes_ = 0;
  std::uint64_t device_calls_ = 0;
  std::uint64_t page_moves_ = 0;
};

}  // namespace memstow

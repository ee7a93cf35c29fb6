#include "alloc/pages/page_pool.h"

#include <algorithm>

#include "alloc/pages/host/fork.h"
#include "alloc/pages/host/huge_pages.h"
#include "alloc/pages/host/residency.h"
#include "alloc/pages/host/trimming.h"
#include "alloc/pages/placement_policy.h"

namespace memstow {

PagePool::PagePool(Device& device, std::size_t address_bytes)
    : device_(device), table_(device.reserve(address_bytes)), lazy_blocks_(table_) {}

void PagePool::set_policy(const MemoryPolicy& policy) {
  policy_ = policy;
  table_.set_wants_huge_pages(policy.huge_pages);
}

Shortage PagePool::acquire(Run block, Use use) {
  const Run pages = pages_overlapping(block);
  table_.prepare(pages);
  if (use == Use::kInFile) return acquire_addresses(block);
  if (const Shortage shortage = check_limit(block); shortage != Shortage::kNone) return shortage;

  table_.add_uses(pages);
  const bool was_ready = is_ready(pages);
  const Run interior = interior_pages(block);
  const bool may_be_lazy = use == Use::kOnce && !interior.empty();
  if ((may_be_lazy && !lazy_blocks_.on_acquire(interior, policy_)) ||
      !(was_ready || back(block, use))) {
    lazy_blocks_.cancel(interior);
    table_.drop_uses(pages);
    return Shortage::kDevice;
  }
  untrim_block(table_, block);
  lazy_blocks_.update_peak();
  // A lazy block's pages would let a steady state grow by memory that the block never took.
  table_.update_peak_used_pages(lazy_blocks_.page_count());
  peak_reserved_bytes_ = std::max(peak_reserved_bytes_, reserved_bytes());
  return Shortage::kNone;
}

// The pages stay untouched, so they take no idle page's memory and no room within the limit.
Shortage PagePool::acquire_addresses(Run block) {
  const Run pages = pages_overlapping(block);
  table_.add_uses(pages);
  bool backed = true;
  for_each_run(
      pages, [&](std::size_t i) { return !table_[i].backed; },
      [&](Run gap) { backed = backed && table_.map_fresh(gap, MapAs::kMaybeUntouched); });
  if (backed) untrim_block(table_, block);
  if (!backed) table_.drop_uses(pages);
  return backed ? Shortage::kNone : Shortage::kDevice;
}

void PagePool::lend(Run bytes) noexcept { mark_trimmed(table_, bytes); }

std::size_t PagePool::lent_bytes(Run block) const {
  return block.empty() ? 0 : trimmed_bytes_in(table_, block);
}

void PagePool::count_outside(std::int64_t bytes) noexcept {
  outside_bytes_ += static_cast<std::size_t>(bytes);
  peak_reserved_bytes_ = std::max(peak_reserved_bytes_, reserved_bytes());
}

std::size_t PagePool::untouched_bytes() { return count_untouched_bytes(table_); }

void PagePool::give_back(Run block) noexcept {
  const Run pages = pages_overlapping(block);
  lazy_blocks_.on_free(interior_pages(block));
  unmap_non_resident(table_, pages);
  table_.drop_uses(pages);
  lazy_blocks_.make_room_for_late_writes();
  const std::size_t max_idle_pages = table_.range().idle_allowance() / kPageBytes;
  table_.evict_idle(subtract_or_zero(table_.idle_pages(), max_idle_pages));
}

Shortage PagePool::resize(Run block, Run resized) {
  const Run pages = pages_overlapping(block);
  const std::size_t new_end = pages_overlapping(resized).end;
  if (new_end < pages.end) give_back({new_end * kPageBytes, block.end});
  if (resized.end <= block.end) return Shortage::kNone;
  // The new part overlaps the block's last page. That page then counts two uses, which keeps
  // acquire() from replacing its memory and losing its contents.
  const Shortage shortage = acquire({block.end - 1, resized.end}, Use::kDense);
  if (shortage == Shortage::kNone) --table_[pages.end - 1].uses;
  return shortage;
}

Run PagePool::prepare_zeroing(Run block) noexcept {
  Run fresh{0, 0};
  for_each_run(
      pages_overlapping(block), [&](std::size_t i) { return table_[i].is_fresh; },
      [&](Run run) { fresh = run.size() > fresh.size() ? run : fresh; });
  // The device zeroes a block of this size by dropping its memory.
  if (block.size() >= kLazyZeroBytes) mark_untouched(table_, interior_pages(block));
  if (fresh.empty()) return {block.first, block.first};
  return {std::max(fresh.first * kPageBytes, block.first),
          std::min(fresh.end * kPageBytes, block.end)};
}

bool PagePool::is_partly_unwritten(Run block) noexcept {
  const Run pages = interior_pages(block);
  std::size_t unwritten = 0;
  for (std::size_t i = pages.first; i < pages.end; ++i) unwritten += !is_written(table_, i);
  return 10 * unwritten > pages.size();
}

// Checks that the growth which a block would cause fits the limit and the device's headroom.
Shortage PagePool::check_limit(Run block) {
  if (!is_limited()) return Shortage::kNone;
  const Run pages = pages_overlapping(block);
  std::size_t unused_pages = 0;
  for (std::size_t i = pages.first; i < pages.end; ++i) unused_pages += table_[i].uses == 0;
  const std::size_t refilled_bytes = trimmed_bytes_in(table_, block);
  if (unused_pages == 0 && refilled_bytes == 0) return Shortage::kNone;
  const std::size_t growth =
      subtract_or_zero(unused_pages, table_.idle_pages()) * kPageBytes + refilled_bytes;
  if (reserved_bytes() + growth > policy_.limit_bytes) return Shortage::kLimit;
  if (policy_.heed_headroom && growth > 0 && growth > headroom(growth)) return Shortage::kHeadroom;
  return Shortage::kNone;
}

// How many more bytes the device can give. The system counts a page only once it is written, so
// our untouched pages are subtracted from what it reports. Finding those is slow, so it is skipped
// when `wanted_bytes` would fit even if every page were untouched.
std::size_t PagePool::headroom(std::size_t wanted_bytes) {
  MemoryInfo info = device_.memory_info();
  if (const std::size_t at_least = info.headroom(reserved_bytes()); at_least >= wanted_bytes) {
    return at_least;
  }
  const std::size_t untouched = count_untouched_bytes(table_);
  // Read again: other threads may have written pages since the first reading.
  info.free_bytes = std::min(info.free_bytes, device_.memory_info().free_bytes);
  return info.headroom(untouched);
}

std::size_t PagePool::effective_limit() {
  if (!policy_.heed_headroom) return policy_.limit_bytes;
  return std::min(policy_.limit_bytes, reserved_bytes() + headroom(kUnlimited));
}

// Whether a new block can use its pages as they are, which is the usual case.
bool PagePool::is_ready(Run pages) const {
  for (std::size_t i = pages.first; i < pages.end; ++i) {
    if (!table_[i].backed || may_need_promotion(table_[i])) return false;
  }
  return true;
}

// Gives memory to each of a block's pages that has none: from idle pages first, then fresh.
bool PagePool::back(Run block, Use use) {
  const Run pages = pages_overlapping(block);
  const auto is_unbacked = [&](std::size_t i) { return !table_[i].backed; };
  for (Run gap = first_run(pages, is_unbacked); !gap.empty() && table_.idle_pages() > 0;
       gap = first_run({gap.first, pages.end}, is_unbacked)) {
    if (!fill_start_of(gap, use)) return false;
  }
  bool backed = promote_to_huge_pages(table_, pages);
  const auto map_missing = [&](Run part, MapAs mode) {
    for_each_run(part, is_unbacked, [&](Run gap) { backed = backed && grow(gap, mode); });
  };
  map_missing(interior_pages(block),
              use == Use::kDense ? MapAs::kHugeMaybeUntouched : MapAs::kMaybeUntouched);
  // Page 0 holds the first small blocks. Many programs have only a few, too few for a huge page.
  map_missing(pages, pages.first == 0 ? MapAs::kMaybeUntouched : MapAs::kOrdinary);
  return backed;
}

// Backs one or more pages at the start of `gap`, as the placement policy says. Some page is idle.
bool PagePool::fill_start_of(Run gap, Use use) {
  // Where moving waits, only a new plan moves pages, to take over what its step has used so far.
  const bool may_take_stale = steady_since_ && (use == Use::kPlanned || !device_.moving_waits());
  const Page* const oldest = table_.oldest_idle();
  const auto [source, max_pages] = choose_pages({
      .wanted_pages = gap.size(),
      .backed_pages = table_.backed_pages(),
      .peak_used_pages = table_.peak_used_pages(),
      .is_limited = is_limited(),
      .is_steady_state = steady_since_.has_value(),
      .has_stale_idle_pages = may_take_stale && oldest->idle_since < *steady_since_,
      .room_to_avoid_waiting = room_to_avoid_waiting(),
  });
  const auto map_fresh = [&](std::size_t count) {
    return table_.map_fresh({gap.first, gap.first + count}, MapAs::kOrdinary);
  };
  if (source == PageSource::kFresh && map_fresh(max_pages)) return true;
  const Run idle = source == PageSource::kOldestIdle ? table_.idle_run_from(oldest, *steady_since_)
                                                     : table_.newest_idle_run(max_pages);
  const std::size_t count = std::min(idle.size(), max_pages);
  table_.move_idle({idle.first, idle.first + count}, gap.first);
  // A move that fails unmaps the idle pages, so fresh ones take their place.
  return table_[gap.first].backed || map_fresh(count);
}

// The device's safety margin is left for its libraries, such as cuBLAS and NCCL.
std::size_t PagePool::room_to_avoid_waiting() {
  if (!device_.moving_waits()) return 0;
  const std::size_t below_limit = subtract_or_zero(policy_.limit_bytes, reserved_bytes());
  return std::min(below_limit, device_.memory_info().headroom(0)) / kPageBytes;
}

// Maps fresh pages when none is idle. Those that replace pages evicted for a lazy block are mapped
// as ordinary ones, because that much memory was resident before.
bool PagePool::grow(Run pages, MapAs mode) {
  const std::size_t split = pages.first + lazy_blocks_.on_growth(pages.size());
  return table_.map_fresh({pages.first, split}, MapAs::kOrdinary) &&
         table_.map_fresh({split, pages.end}, mode);
}

void PagePool::release_idle(Clock::time_point cutoff) noexcept {
  const std::size_t idle_before = table_.idle_pages();
  while (table_.oldest_idle() && table_.oldest_idle()->idle_since <= cutoff) {
    table_.unmap_idle(table_.idle_run_from(table_.oldest_idle(), cutoff));
  }
  if (table_.idle_pages() == idle_before && cutoff != Clock::time_point::max()) return;
  table_.range().finish_unmapping();
  lazy_blocks_.reset_peak();
}

void PagePool::release_idle_at(Run bytes) noexcept {
  for_each_run(
      pages_overlapping(bytes), [&](std::size_t i) { return table_[i].is_idle(); },
      [&](Run run) { table_.unmap_idle(run); });
}

void PagePool::trim(Run hole) noexcept { trim_hole(table_, hole); }

void PagePool::add_stats(AllocatorStats& stats) const {
  stats.reserved_bytes = reserved_bytes();
  stats.peak_reserved_bytes = std::max(peak_reserved_bytes_, reserved_bytes());
  stats.device_calls = table_.device_calls();
  stats.page_moves = table_.page_moves();
}

void PagePool::before_fork() noexcept { exclude_idle_pages_from_fork(table_); }

void PagePool::after_fork_in_parent() noexcept { include_idle_pages_in_fork(table_); }

// The child did not inherit the idle pages, so it must drop them from its table.
void PagePool::after_fork_in_child() noexcept {
  end_steady_state();
  release_idle();
}

}  // namespace memstow

#include "alloc/pages/page_pool.h"

#include <algorithm>

namespace memstow {
namespace {

// From this size a block may be mostly unwritten, and a huge page would round each touch up.
constexpr std::size_t kProbationBytes = 16 * MiB;

Run pages_touched(Run bytes) {
  return {bytes.first / kPageBytes, round_up(bytes.end, kPageBytes) / kPageBytes};
}

// The pages that a big block has to itself; none for other blocks.
Run interior_pages(Run bytes) {
  if (bytes.size() < kProbationBytes) return {0, 0};
  return {round_up(bytes.first, kPageBytes) / kPageBytes, bytes.end / kPageBytes};
}

// Where `bytes` overlap a page, as offsets within it.
Run within_page(std::size_t page, Run bytes) {
  const std::size_t start = page * kPageBytes;
  return {subtract_or_zero(bytes.first, start), std::min(bytes.end - start, kPageBytes)};
}

}  // namespace

PagePool::PagePool(Device& device, std::size_t address_bytes)
    : device_(device),
      range_(device.reserve(address_bytes)),
      trim_unit_(range_->trim_unit()),
      pages_(range_->page_count()) {
  lazy_blocks_.reserve(kMostLazyBlocks);
}

Shortage PagePool::acquire(Run block, Use use) {
  const Run pages = pages_touched(block);
  pages_.prepare(pages.first, pages.end);
  if (const Shortage shortage = admit(block); shortage != Shortage::kNone) return shortage;

  bool ready = true;
  for (std::size_t i = pages.first; i < pages.end; ++i) {
    Page& page = pages_[i];
    if (page.is_idle()) {
      idle_.remove(&page);
      --idle_pages_;
    }
    page.index = i;
    page.is_fresh = false;
    ++page.uses;
    ready &= page.backed && !(page.fine_grained && page.uses == 1);
  }
  const Run interior = interior_pages(block);
  const bool may_be_lazy = use == Use::kOnce && !interior.empty();
  if ((may_be_lazy && !back_lazily(interior)) || !(ready || back(block, use))) {
    unwatch(interior);
    drop_uses(pages);
    return Shortage::kDevice;
  }
  // Only a block's first and last page can be shared, and only shared pages are trimmed.
  for (const std::size_t i : {pages.first, pages.end - 1}) untrim(i, units_touched(i, block));
  mark_pages_ = std::max(mark_pages_, backed_pages_);
  peak_used_pages_ = std::max(peak_used_pages_, backed_pages_ - idle_pages_);
  peak_reserved_bytes_ = std::max(peak_reserved_bytes_, reserved_bytes());
  return Shortage::kNone;
}

Shortage PagePool::resize(Run block, Run resized) {
  const Run pages = pages_touched(block);
  const std::size_t new_end = pages_touched(resized).end;
  if (new_end < pages.end) relinquish({new_end * kPageBytes, block.end});
  if (resized.end <= block.end) return Shortage::kNone;
  // From the last page on, which is then used twice and so cannot be swapped for another.
  const std::size_t last = pages.end - 1;
  const Shortage shortage = acquire({block.end - 1, resized.end}, Use::kDense);
  if (shortage == Shortage::kNone) --pages_[last].uses;
  return shortage;
}

Run PagePool::prepare_zeroing(Run block) noexcept {
  Run fresh{0, 0};
  for_each_run(
      pages_touched(block), [&](std::size_t i) { return pages_[i].is_fresh; },
      [&](Run run) { fresh = run.size() > fresh.size() ? run : fresh; });
  const Run dropped = block.size() >= kLazyZeroBytes ? interior_pages(block) : Run{0, 0};
  for (std::size_t i = dropped.first; i < dropped.end; ++i) {
    pages_[i].on_probation = true;
    pages_[i].seen_resident = false;
  }
  if (fresh.empty()) return {block.first, block.first};
  return {std::max(fresh.first * kPageBytes, block.first),
          std::min(fresh.end * kPageBytes, block.end)};
}

Shortage PagePool::admit(Run block) {
  if (policy_.limit_bytes == kUnlimited && !policy_.heed_headroom) return Shortage::kNone;
  std::size_t unused_pages = 0, refilled_bytes = 0;
  const Run pages = pages_touched(block);
  for (std::size_t i = pages.first; i < pages.end; ++i) {
    const Page& page = pages_[i];
    unused_pages += page.uses == 0;
    if (page.trimmed_units == 0) continue;
    const Run units = units_touched(i, block);
    for (std::size_t unit = units.first; unit < units.end; ++unit) {
      refilled_bytes += page.trimmed[unit] ? trim_unit_ : 0;
    }
  }
  if (unused_pages == 0 && refilled_bytes == 0) return Shortage::kNone;
  const std::size_t growth =
      subtract_or_zero(unused_pages, idle_pages_) * kPageBytes + refilled_bytes;
  if (reserved_bytes() + growth > policy_.limit_bytes) return Shortage::kLimit;
  if (policy_.heed_headroom && growth > 0 && growth > headroom(growth)) return Shortage::kHeadroom;
  return Shortage::kNone;
}

// The system counts a page only once it is written, so pages that are promised but untouched come
// off what it reports. Finding them takes time, which is saved while `wanted_bytes` fit anyway.
std::size_t PagePool::headroom(std::size_t wanted_bytes) {
  const MemoryInfo info = device_.memory_info();
  const std::size_t spare = subtract_or_zero(info.free_bytes, info.safety_margin());
  if (subtract_or_zero(spare, reserved_bytes()) >= wanted_bytes) return spare - reserved_bytes();
  std::size_t untouched = 0;
  pages_.for_each_chunk([&](std::size_t first, std::size_t end) {
    for (std::size_t i = first; i < end; ++i) {
      Page& page = pages_[i];
      if (!page.backed || page.seen_resident) continue;
      const std::size_t resident = range_->resident_bytes(i);
      page.seen_resident = resident == kPageBytes;
      untouched += subtract_or_zero(kPageBytes - page.trimmed_units * trim_unit_, resident);
    }
  });
  // Read again: other threads may have written pages since the first reading.
  const std::size_t free_bytes = std::min(info.free_bytes, device_.memory_info().free_bytes);
  return subtract_or_zero(free_bytes, info.safety_margin() + untouched);
}

std::size_t PagePool::effective_limit() {
  if (!policy_.heed_headroom) return policy_.limit_bytes;
  return std::min(policy_.limit_bytes, reserved_bytes() + headroom(kUnlimited));
}

bool PagePool::back(Run block, Use use) {
  const Run pages = pages_touched(block);
  const auto lacks_memory = [&](std::size_t i) { return !pages_[i].backed; };
  for (Run gap = first_run(pages, lacks_memory); !gap.empty() && idle_pages_ > 0;
       gap = first_run({gap.first, pages.end}, lacks_memory)) {
    std::size_t offered = steady_slack(gap.size());
    if (offered == 0) {
      const Run source = pages_to_move(gap.size());
      move_idle_pages(source, gap.first);
      offered = source.size();
    }
    // Where the move failed, the idle pages were unmapped, and fresh ones take their place.
    if (lacks_memory(gap.first) && !map_fresh({gap.first, gap.first + offered}, Fresh::kOrdinary)) {
      return false;
    }
  }
  bool backed = promote(pages);
  const auto map_missing = [&](Run part, Fresh kind) {
    for_each_run(part, lacks_memory, [&](Run gap) { backed = backed && grow(gap, kind); });
  };
  map_missing(interior_pages(block),
              use == Use::kDense ? Fresh::kHugeOnProbation : Fresh::kOnProbation);
  // The first page holds the first small blocks, of which many programs have a handful.
  map_missing(pages, pages.first == 0 ? Fresh::kOnProbation : Fresh::kOrdinary);
  return backed;
}

// Pages that were shed come back huge at once: they were resident before.
bool PagePool::grow(Run pages, Fresh kind) {
  grown_pages_ += pages.size();
  const std::size_t split = pages.first + std::min(shed_pages_, pages.size());
  shed_pages_ -= split - pages.first;
  return map_fresh({pages.first, split}, Fresh::kOrdinary) && map_fresh({split, pages.end}, kind);
}

// An arena has a few more pages than are ever in use at once, and those would be moved to and fro
// for ever. Once every idle page has served in this spell, this many may be fresh instead.
std::size_t PagePool::steady_slack(std::size_t wanted_pages) const {
  if (!steady_since_ || idle_.front()->idle_since < *steady_since_) return 0;
  const std::size_t allowed = peak_used_pages_ + peak_used_pages_ / 100 + 1;
  // admit() has counted on every idle page being used.
  const bool is_limited = policy_.heed_headroom || policy_.limit_bytes != kUnlimited;
  return is_limited ? 0 : std::min(wanted_pages, subtract_or_zero(allowed, backed_pages_));
}

// The pages freed last: the processor's cache may still hold them, and any surplus is left alone to
// grow old. But in a steady spell those are about to be used again, so older ones go first.
Run PagePool::pages_to_move(std::size_t most) const {
  if (steady_since_ && idle_.front()->idle_since < *steady_since_) {
    const Run old = idle_run_from(idle_.front(), *steady_since_);
    return {old.first, old.first + std::min(old.size(), most)};
  }
  const Page* newest = idle_.back();
  Run source{newest->index, newest->index + 1};
  for (const Page* page = newest->previous;
       page && page->index + 1 == source.first && source.size() < most; page = page->previous) {
    --source.first;
  }
  return source;
}

void PagePool::move_idle_pages(Run source, std::size_t target) {
  ++device_calls_;
  const bool moved = range_->move(source, target);
  for (std::size_t i = 0; i < source.size(); ++i) {
    Page& from = pages_[source.first + i];
    idle_.remove(&from);
    if (!moved) continue;
    Page& to = pages_[target + i];
    to.backed = true;
    to.fine_grained = from.fine_grained;
    to.seen_resident = from.seen_resident;
    ++backed_pages_;
    ++page_moves_;
  }
  idle_pages_ -= source.size();
  forget(source);
}

bool PagePool::map_fresh(Run pages, Fresh kind) {
  if (pages.empty()) return true;
  ++device_calls_;
  const bool huge = policy_.huge_pages && kind != Fresh::kOnProbation;
  if (!range_->map(pages, huge)) return false;
  const bool fine_grained = !huge && policy_.huge_pages && range_->offers_huge_pages();
  for (std::size_t i = pages.first; i < pages.end; ++i) {
    pages_[i].backed = pages_[i].is_fresh = true;
    pages_[i].on_probation = kind != Fresh::kOrdinary;
    pages_[i].fine_grained = fine_grained;
  }
  backed_pages_ += pages.size();
  return true;
}

// Swaps the small system pages of reused pages for huge ones, while no block has data in them.
bool PagePool::promote(Run pages) {
  bool backed = true;
  const auto is_reused = [&](std::size_t i) {
    return pages_[i].fine_grained && pages_[i].uses == 1 && !pages_[i].on_probation;
  };
  for_each_run(pages, is_reused, [&](Run run) {
    forget(run);
    backed &= map_fresh(run, Fresh::kOrdinary);
  });
  return backed;
}

void PagePool::relinquish(Run block) noexcept {
  const Run pages = pages_touched(block);
  // A page that is mostly holes is not worth keeping: in other hands it would fill up.
  const auto is_hollow = [&](std::size_t i) {
    return pages_[i].uses == 1 && (pages_[i].trimmed_units > 0 || !is_written(i));
  };
  learn_from_freed(interior_pages(block));
  for_each_run(pages, is_hollow, [&](Run run) { unmap(run); });
  drop_uses(pages);
  make_room_for_late_writes();
  shed_idle(subtract_or_zero(idle_pages_, range_->idle_allowance() / kPageBytes));
}

// Unmaps up to `count` of the idle pages, oldest first.
void PagePool::shed_idle(std::size_t count) noexcept {
  while (count > 0 && idle_.front()) {
    Run run = idle_run_from(idle_.front(), Clock::time_point::max());
    run.first = run.end - std::min(run.size(), count);
    unmap_idle(run);
    count -= run.size();
  }
}

void PagePool::drop_uses(Run pages) noexcept {
  Clock::time_point now{};
  for (std::size_t i = pages.first; i < pages.end; ++i) {
    Page& page = pages_[i];
    --page.uses;
    if (!page.is_idle()) continue;
    if (now == Clock::time_point{}) now = Clock::now();
    page.on_probation = false;
    page.idle_since = now;
    idle_.push_back(&page);
    ++idle_pages_;
  }
}

void PagePool::release_idle(Clock::time_point cutoff) noexcept {
  const std::size_t idle_before = idle_pages_;
  while (idle_.front() && idle_.front()->idle_since <= cutoff) {
    unmap_idle(idle_run_from(idle_.front(), cutoff));
  }
  if (idle_pages_ == idle_before && cutoff != Clock::time_point::max()) return;
  range_->tidy();
  mark_pages_ = backed_pages_;
  shed_pages_ = 0;
}

void PagePool::release_idle_at(Run bytes) noexcept {
  for_each_run(
      pages_touched(bytes), [&](std::size_t i) { return pages_[i].is_idle(); },
      [&](Run run) { unmap_idle(run); });
}

void PagePool::trim(Run free_bytes) noexcept {
  const Run pages = pages_touched(free_bytes);
  for (const std::size_t i : {pages.first, pages.end - 1}) {
    Page* page = pages_.find(i);
    if (!page || page->uses == 0) continue;
    const Run part = within_page(i, free_bytes);
    for_each_run(
        {round_up(part.first, trim_unit_) / trim_unit_, part.end / trim_unit_},
        [&](std::size_t unit) { return !page->trimmed[unit]; },
        [&](Run units) {
          ++device_calls_;
          const std::size_t bytes = units.size() * trim_unit_;
          if (!range_->trim(i * kPageBytes + units.first * trim_unit_, bytes)) return;
          for (std::size_t unit = units.first; unit < units.end; ++unit) page->trimmed.set(unit);
          page->trimmed_units += static_cast<std::uint32_t>(units.size());
          page->fine_grained = policy_.huge_pages && range_->offers_huge_pages();
          page->seen_resident = false;
          trimmed_bytes_ += bytes;
        });
  }
}

Run PagePool::units_touched(std::size_t page, Run bytes) const {
  if (pages_[page].trimmed_units == 0) return {0, 0};
  const Run part = within_page(page, bytes);
  return {part.first / trim_unit_, round_up(part.end, trim_unit_) / trim_unit_};
}

void PagePool::untrim(std::size_t index, Run units) noexcept {
  Page& page = pages_[index];
  for (std::size_t unit = units.first; unit < units.end && page.trimmed_units > 0; ++unit) {
    if (!page.trimmed[unit]) continue;
    page.trimmed.reset(unit);
    --page.trimmed_units;
    trimmed_bytes_ -= trim_unit_;
  }
}

void PagePool::unmap(Run pages) noexcept {
  ++device_calls_;
  range_->unmap(pages);
  forget(pages);
  peak_used_pages_ = std::min(peak_used_pages_, backed_pages_);
}

// Records that `pages` have lost their memory.
void PagePool::forget(Run pages) noexcept {
  for (std::size_t i = pages.first; i < pages.end; ++i) {
    Page& page = pages_[i];
    untrim(i, {0, page.trimmed.size()});
    page.backed = page.is_fresh = page.fine_grained = false;
    page.on_probation = page.seen_resident = false;
  }
  backed_pages_ -= pages.size();
}

// The pages that follow `oldest` both in the idle list and in address.
Run PagePool::idle_run_from(const Page* oldest, Clock::time_point cutoff) const {
  Run run{oldest->index, oldest->index + 1};
  for (const Page* page = oldest->next;
       page && page->index == run.end && page->idle_since <= cutoff; page = page->next) {
    ++run.end;
  }
  return run;
}

void PagePool::unmap_idle(Run pages) noexcept {
  for (std::size_t i = pages.first; i < pages.end; ++i) idle_.remove(&pages_[i]);
  idle_pages_ -= pages.size();
  unmap(pages);
}

void PagePool::add_stats(AllocatorStats& stats) const {
  stats.reserved_bytes = reserved_bytes();
  stats.peak_reserved_bytes = std::max(peak_reserved_bytes_, reserved_bytes());
  stats.device_calls = device_calls_;
  stats.page_moves = page_moves_;
}

void PagePool::before_fork() noexcept {
  for (const Page* page = idle_.front(); page;) {
    const Run run = idle_run_from(page, Clock::time_point::max());
    page = pages_[run.end - 1].next;
    range_->set_inherited(run, false);
  }
}

void PagePool::after_fork_in_parent() noexcept {
  for (const Page* page = idle_.front(); page;) {
    const Run run = idle_run_from(page, Clock::time_point::max());
    page = pages_[run.end - 1].next;
    // A page that the next child would not get must never hold a block.
    if (!range_->set_inherited(run, true)) unmap_idle(run);
  }
}

}  // namespace memstow

// The part of PagePool that deals with big blocks which may not be written in full.
//
// Recycled pages are resident whether or not their new owner writes them, and cannot be taken back
// from a live block. So a block that is forecast to stay partly unwritten is "lazy": it gets
// untouched pages, and idle pages are given up for those that it is expected to write.

#include <algorithm>

#include "alloc/pages/page_pool.h"

namespace memstow {
namespace {

// Bounds what a long-lived block that never fills up can cost in page faults.
constexpr int kMostPayments = 3;

}  // namespace

bool PagePool::back_lazily(Run interior) {
  SiteHistory& site = forecast_.current_site();
  if (site.writes_everything()) return true;
  // With small system pages, swapping recycled pages for fresh ones would be a storm of faults.
  if (!policy_.huge_pages || !range_->offers_huge_pages()) return true;
  std::erase_if(lazy_blocks_, [&](const LazyBlock& block) {
    const std::size_t pages = block.pages.size();
    if (leading_written_pages(block.pages) < pages) return false;
    block.site->record({pages, pages, pages, false});
    return true;
  });
  if (site.writes_everything()) return true;

  std::size_t at_hand = idle_pages_;
  for (std::size_t i = interior.first; i < interior.end; ++i) at_hand += pages_[i].backed;
  if (site.is_well_below_its_largest(interior.size()) && at_hand >= interior.size()) return true;

  // The start that it is known to write before the peak may as well be recycled pages.
  const std::size_t leading = site.leading_pages(interior.size());
  const Run tail{interior.first + leading, interior.end};
  const std::size_t expected = site.expected_pages(interior.size()) - leading;
  std::size_t in_place = 0;
  for (std::size_t i = tail.first; i < tail.end; ++i) in_place += pages_[i].backed;
  const std::size_t over_mark = subtract_or_zero(backed_pages_ + tail.size(), mark_pages_);
  // Under a limit, admit() has counted on every idle page being used.
  const bool limited = policy_.heed_headroom ||
                       (backed_pages_ + interior.size() + 2) * kPageBytes > policy_.limit_bytes;
  const std::size_t price = std::clamp(limited ? tail.size() : std::max(expected, over_mark),
                                       in_place, in_place + idle_pages_);
  // Those pages would go unused beside this block anyway, so it may as well have them.
  if (price > expected + interior.size() / 4) return true;

  for_each_run(tail, [&](std::size_t i) { return pages_[i].backed; }, [&](Run run) { unmap(run); });
  shed_idle(price - in_place);
  const bool paid_for = price >= expected && 8 * expected >= tail.size() && !site.scatters();
  if (!map_fresh(tail, paid_for ? Fresh::kHugeOnProbation : Fresh::kOnProbation)) return false;
  shed_pages_ = std::min(shed_pages_ + price, mark_pages_);
  if (lazy_blocks_.size() == kMostLazyBlocks) lazy_blocks_.erase(lazy_blocks_.begin());
  lazy_blocks_.push_back(
      {interior, &site, leading + expected, expected, grown_pages_, kMostPayments});
  return true;
}

// Once the heap has grown again, what a lazy block has yet to write would come on top of that peak.
// So when the peak has passed, idle pages make room for it.
void PagePool::make_room_for_late_writes() noexcept {
  for (LazyBlock& block : lazy_blocks_) {
    if (block.payments_left == 0 || block.grown_pages == grown_pages_) continue;
    if (idle_pages_ < block.pages_to_write) continue;
    block.pages_to_write = subtract_or_zero(block.expected_pages, written_pages(block.pages));
    const std::size_t price =
        std::min({block.pages_to_write, grown_pages_ - block.grown_pages, idle_pages_});
    shed_idle(price);
    shed_pages_ = std::min(shed_pages_ + price, mark_pages_);
    block.leading_pages = std::min(block.leading_pages, leading_written_pages(block.pages));
    block.grown_pages = grown_pages_;
    block.payments_left = block.pages_to_write > 0 ? block.payments_left - 1 : 0;
  }
}

// Stops watching a block, and returns what was known of it if it was lazy.
std::optional<PagePool::LazyBlock> PagePool::unwatch(Run interior) noexcept {
  if (interior.empty()) return std::nullopt;
  const auto found = std::ranges::find(lazy_blocks_, interior.first,
                                       [](const LazyBlock& lazy) { return lazy.pages.first; });
  if (found == lazy_blocks_.end()) return std::nullopt;
  const LazyBlock block = *found;
  lazy_blocks_.erase(found);
  return block;
}

void PagePool::learn_from_freed(Run interior) noexcept {
  const std::optional<LazyBlock> block = unwatch(interior);
  if (!block) return;
  std::size_t written = 0, grazed = 0;
  for (std::size_t i = interior.first; i < interior.end; ++i) {
    const bool full = is_written(i);
    written += full;
    grazed += !full && range_->resident_bytes(i) > 0;
  }
  const std::size_t leading = std::min(block->leading_pages, leading_written_pages(interior));
  block->site->record({interior.size(), written, leading, grazed > written + 2});
}

std::size_t PagePool::written_pages(Run pages) noexcept {
  std::size_t written = 0;
  for (std::size_t i = pages.first; i < pages.end; ++i) written += is_written(i);
  return written;
}

std::size_t PagePool::leading_written_pages(Run pages) noexcept {
  std::size_t page = pages.first;
  while (page < pages.end && is_written(page)) ++page;
  return page - pages.first;
}

// Ends the page's probation if at least half of it is resident.
bool PagePool::is_written(std::size_t index) noexcept {
  Page& page = pages_[index];
  if (page.on_probation) page.on_probation = range_->resident_bytes(index) < kPageBytes / 2;
  return !page.on_probation;
}

}  // namespace memstow

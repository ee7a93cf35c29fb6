#include "alloc/pages/host/lazy_blocks.h"

#include <algorithm>

#include "alloc/pages/host/residency.h"

namespace memstow {
namespace {

// Bounds the page faults that a long-lived block can cause by never filling up.
constexpr int kMaxEvictionsPerBlock = 3;

}  // namespace

bool LazyBlocks::on_acquire(Run interior, const MemoryPolicy& policy) {
  SiteHistory& site = forecast_.current_site();
  if (site.writes_everything()) return true;
  // Without huge pages, replacing reused pages by fresh ones would cause too many page faults.
  if (!table_.uses_huge_pages()) return true;
  drop_fully_written_blocks();
  if (site.writes_everything()) return true;

  const std::size_t idle = table_.idle_pages(), backed = table_.backed_pages();
  const bool fits_without_growth = idle + table_.count_backed(interior) >= interior.size();
  if (site.is_well_below_its_largest(interior.size()) && fits_without_growth) return true;

  // The block is known to write its leading pages early, so only the tail is made lazy.
  const std::size_t leading = site.leading_pages(interior.size());
  const Run tail{interior.first + leading, interior.end};
  const std::size_t expected = site.expected_pages(interior.size()) - leading;
  const std::size_t in_place = table_.count_backed(tail);
  const std::size_t over_peak = subtract_or_zero(backed + tail.size(), peak_backed_pages_);
  // The check against a limit has assumed that every idle page is reused.
  const bool is_near_limit =
      policy.heed_headroom || (backed + interior.size() + 2) * kPageBytes > policy.limit_bytes;
  const std::size_t to_evict = std::clamp(
      is_near_limit ? tail.size() : std::max(expected, over_peak), in_place, in_place + idle);
  // Evicting far more than the block will write gains nothing over letting it have those pages.
  if (to_evict > expected + interior.size() / 4) return true;

  for_each_run(
      tail, [&](std::size_t i) { return table_[i].backed; }, [&](Run run) { table_.unmap(run); });
  table_.evict_idle(to_evict - in_place);
  const bool huge = to_evict >= expected && 8 * expected >= tail.size() && !site.scatters();
  if (!table_.map_fresh(tail, huge ? MapAs::kHugeMaybeUntouched : MapAs::kMaybeUntouched)) {
    return false;
  }
  count_evicted(to_evict);
  if (blocks_.size() == kMaxBlocks) blocks_.erase(blocks_.begin());
  blocks_.push_back(
      {interior, &site, leading + expected, expected, grown_pages_, kMaxEvictionsPerBlock});
  return true;
}

void LazyBlocks::on_free(Run interior) noexcept {
  const std::optional<Block> block = extract(interior);
  if (!block) return;
  std::size_t written = 0, barely_written = 0;
  for (std::size_t i = interior.first; i < interior.end; ++i) {
    const bool full = is_written(table_, i);
    written += full;
    barely_written += !full && table_.range().resident_bytes(i) > 0;
  }
  const std::size_t leading = std::min(block->leading_pages, leading_written_pages(interior));
  block->site->record({interior.size(), written, leading, barely_written > written + 2});
}

void LazyBlocks::make_room_for_late_writes() noexcept {
  for (Block& block : blocks_) {
    if (block.evictions_left == 0 || block.grown_pages == grown_pages_) continue;
    if (table_.idle_pages() < block.pages_to_write) continue;
    block.pages_to_write = subtract_or_zero(block.expected_pages, written_pages(block.pages));
    const std::size_t to_evict =
        std::min({block.pages_to_write, grown_pages_ - block.grown_pages, table_.idle_pages()});
    table_.evict_idle(to_evict);
    count_evicted(to_evict);
    block.leading_pages = std::min(block.leading_pages, leading_written_pages(block.pages));
    block.grown_pages = grown_pages_;
    block.evictions_left = block.pages_to_write > 0 ? block.evictions_left - 1 : 0;
  }
}

std::size_t LazyBlocks::on_growth(std::size_t count) noexcept {
  grown_pages_ += count;
  const std::size_t replaced = std::min(evicted_pages_, count);
  evicted_pages_ -= replaced;
  return replaced;
}

void LazyBlocks::reset_peak() noexcept {
  peak_backed_pages_ = table_.backed_pages();
  evicted_pages_ = 0;
}

// Stops tracking the blocks that have written every page, and tells their call sites so.
void LazyBlocks::drop_fully_written_blocks() {
  std::erase_if(blocks_, [&](const Block& block) {
    const std::size_t pages = block.pages.size();
    if (leading_written_pages(block.pages) < pages) return false;
    block.site->record({pages, pages, pages, false});
    return true;
  });
}

// Stops tracking a block, and returns its record. Empty if it was not lazy.
std::optional<LazyBlocks::Block> LazyBlocks::extract(Run interior) noexcept {
  if (interior.empty()) return std::nullopt;
  const auto found = std::ranges::find(blocks_, interior.first,
                                       [](const Block& lazy) { return lazy.pages.first; });
  if (found == blocks_.end()) return std::nullopt;
  const Block block = *found;
  blocks_.erase(found);
  return block;
}

void LazyBlocks::count_evicted(std::size_t count) noexcept {
  evicted_pages_ = std::min(evicted_pages_ + count, peak_backed_pages_);
}

std::size_t LazyBlocks::written_pages(Run pages) noexcept {
  std::size_t written = 0;
  for (std::size_t i = pages.first; i < pages.end; ++i) written += is_written(table_, i);
  return written;
}

std::size_t LazyBlocks::leading_written_pages(Run pages) noexcept {
  std::size_t page = pages.first;
  while (page < pages.end && is_written(table_, page)) ++page;
  return page - pages.first;
}

}  // namespace memstow

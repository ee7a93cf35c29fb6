#include "alloc/pages/page_table.h"

#include <algorithm>

namespace memstow {

PageTable::PageTable(std::unique_ptr<AddressRange> range)
    : range_(std::move(range)), trim_unit_(range_->trim_unit()), pages_(range_->page_count()) {}

void PageTable::add_uses(Run pages) noexcept {
  for (std::size_t i = pages.first; i < pages.end; ++i) {
    Page& page = pages_[i];
    if (page.is_idle()) {
      idle_.remove(&page);
      --idle_pages_;
    }
    page.index = i;
    page.is_fresh = false;
    ++page.uses;
  }
}

void PageTable::drop_uses(Run pages) noexcept {
  Clock::time_point now{};
  for (std::size_t i = pages.first; i < pages.end; ++i) {
    Page& page = pages_[i];
    --page.uses;
    if (!page.is_idle()) continue;
    if (now == Clock::time_point{}) now = Clock::now();
    page.maybe_untouched = false;
    page.idle_since = now;
    idle_.push_back(&page);
    ++idle_pages_;
  }
}

Run PageTable::idle_run_from(const Page* first, Clock::time_point cutoff) const {
  Run run{first->index, first->index + 1};
  for (const Page* page = first->next; page && page->index == run.end && page->idle_since <= cutoff;
       page = page->next) {
    ++run.end;
  }
  return run;
}

Run PageTable::newest_idle_run(std::size_t max_pages) const {
  const Page* newest = idle_.back();
  Run run{newest->index, newest->index + 1};
  for (const Page* page = newest->previous;
       page && page->index + 1 == run.first && run.size() < max_pages; page = page->previous) {
    --run.first;
  }
  return run;
}

bool PageTable::map_fresh(Run pages, MapAs mode) {
  if (pages.empty()) return true;
  ++device_calls_;
  const bool huge = wants_huge_pages_ && mode != MapAs::kMaybeUntouched;
  if (!range_->map(pages, huge)) return false;
  const bool has_small_pages = !huge && uses_huge_pages();
  for (std::size_t i = pages.first; i < pages.end; ++i) {
    pages_[i].backed = pages_[i].is_fresh = true;
    pages_[i].maybe_untouched = mode != MapAs::kOrdinary;
    pages_[i].has_small_pages = has_small_pages;
  }
  backed_pages_ += pages.size();
  return true;
}

bool PageTable::remap_fresh(Run pages) {
  mark_unbacked(pages);
  return map_fresh(pages, MapAs::kOrdinary);
}

void PageTable::move_idle(Run source, std::size_t target) {
  ++device_calls_;
  const bool moved = range_->move(source, target);
  remove_from_idle(source);
  for (std::size_t i = 0; moved && i < source.size(); ++i) {
    const Page& from = pages_[source.first + i];
    Page& to = pages_[target + i];
    to.backed = true;
    to.has_small_pages = from.has_small_pages;
    to.seen_resident = from.seen_resident;
    ++backed_pages_;
    ++page_moves_;
  }
  mark_unbacked(source);
}

void PageTable::unmap(Run pages) noexcept {
  ++device_calls_;
  range_->unmap(pages);
  mark_unbacked(pages);
  peak_used_pages_ = std::min(peak_used_pages_, backed_pages_);
}

void PageTable::unmap_idle(Run pages) noexcept {
  remove_from_idle(pages);
  unmap(pages);
}

void PageTable::evict_idle(std::size_t count) noexcept {
  while (count > 0 && idle_.front()) {
    Run run = idle_run_from(idle_.front());
    run.first = run.end - std::min(run.size(), count);
    unmap_idle(run);
    count -= run.size();
  }
}

void PageTable::trim(std::size_t index, Run units) noexcept {
  ++device_calls_;
  const std::size_t bytes = units.size() * trim_unit_;
  if (!range_->trim(index * kPageBytes + units.first * trim_unit_, bytes)) return;
  mark_trimmed(index, units);
}

void PageTable::mark_trimmed(std::size_t index, Run units) noexcept {
  Page& page = pages_[index];
  for (std::size_t unit = units.first; unit < units.end; ++unit) page.trimmed.set(unit);
  page.trimmed_units += static_cast<std::uint32_t>(units.size());
  page.has_small_pages = uses_huge_pages();
  page.seen_resident = false;
  trimmed_bytes_ += units.size() * trim_unit_;
}

void PageTable::untrim(std::size_t index, Run units) noexcept {
  Page& page = pages_[index];
  for (std::size_t unit = units.first; unit < units.end && page.trimmed_units > 0; ++unit) {
    if (!page.trimmed[unit]) continue;
    page.trimmed.reset(unit);
    page.seen_resident = false;
    --page.trimmed_units;
    trimmed_bytes_ -= trim_unit_;
  }
}

std::size_t PageTable::count_backed(Run pages) const {
  std::size_t count = 0;
  for (std::size_t i = pages.first; i < pages.end; ++i) count += pages_[i].backed;
  return count;
}

void PageTable::remove_from_idle(Run pages) noexcept {
  for (std::size_t i = pages.first; i < pages.end; ++i) idle_.remove(&pages_[i]);
  idle_pages_ -= pages.size();
}

// Records that `pages` have lost their memory.
void PageTable::mark_unbacked(Run pages) noexcept {
  for (std::size_t i = pages.first; i < pages.end; ++i) {
    Page& page = pages_[i];
    untrim(i, {0, page.trimmed.size()});
    page.backed = page.is_fresh = page.has_small_pages = false;
    page.maybe_untouched = page.seen_resident = false;
  }
  backed_pages_ -= pages.size();
}

}  // namespace memstow

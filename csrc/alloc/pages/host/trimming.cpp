#include "alloc/pages/host/trimming.h"

#include <algorithm>

namespace memstow {
namespace {

// Where `bytes` overlap a page, as offsets within it.
Run within_page(std::size_t page, Run bytes) {
  const std::size_t start = page * kPageBytes;
  return {subtract_or_zero(bytes.first, start), std::min(bytes.end - start, kPageBytes)};
}

// The units of a page that `bytes` overlap. Empty if nothing of the page is trimmed.
Run units_to_check(const PageTable& table, std::size_t page, Run bytes) {
  if (table[page].trimmed_units == 0) return {0, 0};
  const Run part = within_page(page, bytes);
  const std::size_t unit = table.trim_unit();
  return {part.first / unit, round_up(part.end, unit) / unit};
}

}  // namespace

void trim_hole(PageTable& table, Run hole) noexcept {
  const Run pages = pages_overlapping(hole);
  const std::size_t unit_bytes = table.trim_unit();
  for (const std::size_t i : {pages.first, pages.end - 1}) {
    const Page* page = table.find(i);
    if (!page || page->uses == 0) continue;
    const Run part = within_page(i, hole);
    for_each_run(
        {round_up(part.first, unit_bytes) / unit_bytes, part.end / unit_bytes},
        [&](std::size_t unit) { return !page->trimmed[unit]; },
        [&](Run units) { table.trim(i, units); });
  }
}

void mark_trimmed(PageTable& table, Run bytes) noexcept {
  const Run pages = pages_overlapping(bytes);
  for (std::size_t i = pages.first; i < pages.end; ++i) {
    const Run part = within_page(i, bytes);
    table.mark_trimmed(i, {part.first / table.trim_unit(), part.end / table.trim_unit()});
  }
}

std::size_t trimmed_bytes_in(const PageTable& table, Run block) {
  const Run pages = pages_overlapping(block);
  std::size_t count = 0;
  for (std::size_t i = pages.first; i < pages.end; ++i) {
    const Run units = units_to_check(table, i, block);
    for (std::size_t unit = units.first; unit < units.end; ++unit) count += table[i].trimmed[unit];
  }
  return count * table.trim_unit();
}

void untrim_block(PageTable& table, Run block) noexcept {
  // Only a block's first and last page can be shared, and only shared pages are trimmed.
  const Run pages = pages_overlapping(block);
  for (const std::size_t i : {pages.first, pages.end - 1}) {
    table.untrim(i, units_to_check(table, i, block));
  }
}

}  // namespace memstow

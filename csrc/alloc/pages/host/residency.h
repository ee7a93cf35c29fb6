#pragma once

#include "alloc/pages/page_table.h"

// Linux makes a mapped page resident only when it is first written. These functions find out which
// pages have been. On other devices every backed page is resident.
namespace memstow {

// A block of this size or more may be a workspace that is never written in full.
inline constexpr std::size_t kMinUntouchedBlockBytes = 16 * MiB;

// The pages that lie wholly inside such a block. Empty for a smaller block.
inline Run interior_pages(Run block) {
  if (block.size() < kMinUntouchedBlockBytes) return {0, 0};
  return {round_up(block.first, kPageBytes) / kPageBytes, block.end / kPageBytes};
}

// Whether a page counts as written: at least half of it is resident. A yes is remembered.
inline bool is_written(PageTable& table, std::size_t index) noexcept {
  Page& page = table[index];
  if (!page.maybe_untouched) return true;
  page.maybe_untouched = table.range().resident_bytes(index) < kPageBytes / 2;
  return !page.maybe_untouched;
}

// Records that `pages` are about to stop being resident, though they stay mapped.
inline void mark_untouched(PageTable& table, Run pages) noexcept {
  for (std::size_t i = pages.first; i < pages.end; ++i) {
    table[i].maybe_untouched = true;
    table[i].seen_resident = false;
  }
}

// Unmaps those of a freed block's pages that are trimmed or mostly non-resident. If they were kept
// as idle pages, the next block would fill them and so raise the process's memory.
inline void unmap_non_resident(PageTable& table, Run pages) noexcept {
  const auto is_non_resident = [&](std::size_t i) {
    return table[i].uses == 1 && (table[i].trimmed_units > 0 || !is_written(table, i));
  };
  for_each_run(pages, is_non_resident, [&](Run run) { table.unmap(run); });
}

// The reserved bytes that are not resident. It makes a system call for each page in doubt.
inline std::size_t count_untouched_bytes(PageTable& table) {
  std::size_t untouched = 0;
  table.for_each_chunk([&](std::size_t first, std::size_t end) {
    for (std::size_t i = first; i < end; ++i) {
      Page& page = table[i];
      const std::size_t reserved = kPageBytes - page.trimmed_units * table.trim_unit();
      if (!page.backed || page.seen_resident || !reserved) continue;
      const std::size_t resident = table.range().resident_bytes(i);
      page.seen_resident = resident >= reserved;
      untouched += subtract_or_zero(reserved, resident);
    }
  });
  return untouched;
}

}  // namespace memstow

#pragma once

#include "alloc/pages/page_table.h"

// Promotion replaces a page's small system pages by one huge page. It loses the page's contents,
// so it is done just as a new block takes the page, and only if no other block shares it.
namespace memstow {

inline bool may_need_promotion(const Page& page) { return page.has_small_pages && page.uses == 1; }

// Promotes the reused pages of a new block. False if some page was left without memory.
inline bool promote_to_huge_pages(PageTable& table, Run pages) {
  bool backed = true;
  const auto is_reused = [&](std::size_t i) {
    return may_need_promotion(table[i]) && !table[i].maybe_untouched;
  };
  for_each_run(pages, is_reused, [&](Run run) { backed &= table.remap_fresh(run); });
  return backed;
}

}  // namespace memstow

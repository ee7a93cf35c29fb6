#pragma once

#include "alloc/pages/page_table.h"

// Keeps idle pages out of a forked child. Otherwise the child would share them until the parent
// reused them, and from then on hold copies that it has no use for.
namespace memstow {

// Calls visit(run) for each run of idle pages. `visit` may unmap the run.
template <typename Visit>
void for_each_idle_run(const PageTable& table, Visit visit) {
  for (const Page* page = table.oldest_idle(); page;) {
    const Run run = table.idle_run_from(page);
    page = table[run.end - 1].next;
    visit(run);
  }
}

inline void exclude_idle_pages_from_fork(PageTable& table) noexcept {
  for_each_idle_run(table, [&](Run run) { table.range().set_inherited(run, false); });
}

// Undoes the above in the parent. A page for which that fails is unmapped, because a block placed
// on it would be missing from the next child.
inline void include_idle_pages_in_fork(PageTable& table) noexcept {
  for_each_idle_run(table, [&](Run run) {
    if (!table.range().set_inherited(run, true)) table.unmap_idle(run);
  });
}

}  // namespace memstow

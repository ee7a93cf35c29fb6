#pragma once

#include "alloc/pages/page_table.h"

// Trimming returns the free part of a page to the system while blocks use the rest of it. It works
// in units of one system page. Holes and blocks are given as byte offsets.
namespace memstow {

// Trims the two ends of a hole. The pages in between hold no block, and are released whole.
void trim_hole(PageTable& table, Run hole) noexcept;

// Counts whole units of a block as trimmed, and leaves their memory to the caller.
void mark_trimmed(PageTable& table, Run bytes) noexcept;

// How many trimmed bytes a new block would bring back into use.
std::size_t trimmed_bytes_in(const PageTable& table, Run block);

// Counts the trimmed units under a new block as reserved again.
void untrim_block(PageTable& table, Run block) noexcept;

}  // namespace memstow

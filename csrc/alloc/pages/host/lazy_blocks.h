#pragma once

#include <optional>
#include <vector>

#include "alloc/pages/host/write_forecast.h"
#include "alloc/pages/page_table.h"

namespace memstow {

// Keeps the unwritten part of a large block from taking up host memory. Not thread-safe.
//
// A reused page is resident whether or not its new block writes it. So a block that is forecast to
// stay partly unwritten is made "lazy": it gets fresh, untouched pages, and as many idle pages are
// evicted as it is expected to write. Blocks are given by their interior_pages().
class LazyBlocks {
 public:
  explicit LazyBlocks(PageTable& table) : table_(table) { blocks_.reserve(kMaxBlocks); }

  // Makes a new block lazy if that is likely to save memory. False only if mapping failed.
  bool on_acquire(Run interior, const MemoryPolicy& policy);
  // Forgets a block whose allocation has failed.
  void cancel(Run interior) noexcept { extract(interior); }
  // If the block was lazy, adds what it wrote to its call site's history.
  void on_free(Run interior) noexcept;
  // Evicts idle pages for what live lazy blocks have yet to write. Those writes would otherwise
  // come on top of the peak that the pool has reached since the blocks were made.
  void make_room_for_late_writes() noexcept;

  // Records that the pool maps `count` more pages, and returns how many replace evicted ones.
  std::size_t on_growth(std::size_t count) noexcept;
  std::size_t page_count() const noexcept {
    std::size_t count = 0;
    for (const Block& block : blocks_) count += block.pages.size();
    return count;
  }
  void update_peak() { peak_backed_pages_ = std::max(peak_backed_pages_, table_.backed_pages()); }
  // Call this when idle pages have been released.
  void reset_peak() noexcept;

 private:
  struct Block {
    Run pages;
    SiteHistory* site;
    std::size_t expected_pages;  // how many it is forecast to write
    std::size_t pages_to_write;  // how many of those were unwritten at the last check
    std::size_t grown_pages;     // the value of grown_pages_ when room was last made for it
    int evictions_left;
    std::size_t leading_pages = kUnlimited;  // written from its start, at its first peak
  };
  static constexpr std::size_t kMaxBlocks = 32;

  void drop_fully_written_blocks();
  std::optional<Block> extract(Run interior) noexcept;
  void count_evicted(std::size_t count) noexcept;
  std::size_t written_pages(Run pages) noexcept;
  std::size_t leading_written_pages(Run pages) noexcept;

  PageTable& table_;
  std::vector<Block> blocks_;
  std::size_t peak_backed_pages_ = 0;  // since idle pages were last released
  std::size_t grown_pages_ = 0;        // all that were ever mapped because none was idle
  std::size_t evicted_pages_ = 0;      // evicted for lazy blocks, and not yet mapped again
  WriteForecast forecast_;
};

}  // namespace memstow

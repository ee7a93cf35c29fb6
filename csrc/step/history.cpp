#include "step/history.h"

#include <algorithm>
#include <cstdio>
#include <utility>

#include "device/host_memory.h"
#include "step/recording.h"
#include "util/bytes.h"

namespace memstow::step {
namespace {

constexpr std::size_t kMaxSamples = 4096;

std::size_t resident_bytes() {
  std::size_t pages = 0;
  if (std::FILE* file = std::fopen("/proc/self/statm", "re")) {
    if (std::fscanf(file, "%*u %zu", &pages) != 1) pages = 0;
    std::fclose(file);
  }
  return pages * system_page_bytes();
}

History::Sample higher(const History::Sample& a, const History::Sample& b) {
  return {b.seconds, std::max(a.live_bytes, b.live_bytes),
          std::max(a.reserved_bytes, b.reserved_bytes),
          std::max(a.resident_bytes, b.resident_bytes)};
}

}  // namespace

void History::start(OriginReader read_origin, std::uint64_t reach) {
  read_origin_ = read_origin;
  reach_ = reach;
  start_ = Clock::now();
  sample(true);
  running_.set(true);
}

// Starts a block's life. Only a large one advances the clock here. This needs the mutex.
History::Block History::new_block(std::size_t bytes, const std::string& place) {
  const bool is_large = bytes >= kMinRecordedBytes;
  return {bytes, is_large ? time_++ : time_, 0, is_large ? origins_.number_of(place) : 0,
          tag_.load(std::memory_order_relaxed)};
}

void History::count_allocation(void* block, std::size_t bytes) noexcept try {
  const bool is_large = bytes >= kMinRecordedBytes;
  const std::string place = read_origin_ && is_large ? read_origin_() : "";
  {
    const std::lock_guard lock(mutex_);
    // Adopted memory may have been released unseen, and its address then comes back here.
    const Block stale = std::exchange(live_[block], new_block(bytes, place));
    discount(stale);
    if (!is_large) return;
    live_bytes_ += bytes;
    recent_peak_bytes_ = std::max(recent_peak_bytes_, live_bytes_ - adopted_bytes_);
    if (live_bytes_ > peak_bytes_) peak_bytes_ = live_bytes_, peak_time_ = time_;
  }
  sample(false);
} catch (const std::bad_alloc&) {
  // The block is left out of the report.
}

// Takes a block out of the totals. This needs the mutex.
void History::discount(const Block& block) {
  if (block.size < kMinRecordedBytes) return;
  live_bytes_ -= block.size;
  if (block.is_adopted) adopted_bytes_ -= block.size;
}

void History::count_free(void* block, bool only_if_adopted) noexcept try {
  // Sample before the live bytes fall, since by now the block's pages have been written.
  if (!heap_.is_small(block)) sample(false);
  const std::lock_guard lock(mutex_);
  const auto found = live_.find(block);
  if (found == live_.end() || (only_if_adopted && !found->second.is_adopted)) return;
  Block freed = found->second;
  live_.erase(found);
  discount(freed);
  if (freed.size < kMinRecordedBytes && (freed.mark == 0 || freed.lower == time_)) return;
  // Every block that is kept advances the clock. Otherwise `reach` would not bound their number.
  freed.upper = time_++;
  freed.died = tag_.load(std::memory_order_relaxed);
  freed_.push_back(freed);
  if (freed_.size() <= std::max<std::size_t>(4 * reach_, drop_at_)) return;
  drop_far_from_peak();
  drop_at_ = 2 * freed_.size();
} catch (const std::bad_alloc&) {
  // The block is left out of the report.
}

bool History::mark(void* block, std::uint32_t mark, bool replaces) {
  const std::lock_guard lock(mutex_);
  const auto found = live_.find(block);
  if (found == live_.end()) return false;
  if (replaces || found->second.mark == 0) found->second.mark = mark;
  return !found->second.is_adopted;
}

void History::adopt(void* address, std::size_t bytes, std::uint32_t mark) {
  // A part of one of the heap's blocks, such as a row of an array, is counted with that block.
  if (heap_.covers(address)) return;
  const std::lock_guard lock(mutex_);
  Block block = new_block(bytes, "");
  block.mark = mark, block.is_adopted = true;
  if (!live_.emplace(address, block).second || bytes < kMinRecordedBytes) return;
  live_bytes_ += bytes, adopted_bytes_ += bytes;
  if (live_bytes_ > peak_bytes_) peak_bytes_ = live_bytes_, peak_time_ = time_;
}

void History::count_refusal(std::size_t bytes) noexcept try {
  const std::string place = read_origin_ ? read_origin_() : "";
  const std::lock_guard lock(mutex_);
  const std::uint64_t tag = tag_.load(std::memory_order_relaxed);
  refused_ = Block{bytes, time_, time_ + 1, origins_.number_of(place), tag, tag};
  ++time_;
} catch (const std::bad_alloc&) {
  // The request is left out of the report.
}

// Drops freed blocks, except those that were live near the peak, and recent ones that may be near a
// later peak.
void History::drop_far_from_peak() {
  std::erase_if(freed_, [&](const Block& block) {
    const bool is_near_peak =
        block.upper + reach_ > peak_time_ && block.lower < peak_time_ + reach_;
    return !is_near_peak && block.upper + reach_ <= time_;
  });
}

// Takes a sample if one is due. When the list is full, it merges pairs and halves the rate.
void History::sample(bool is_forced) {
  const Clock::time_point now = Clock::now();
  std::size_t fall = 0;
  {
    const std::lock_guard lock(mutex_);
    if (now < next_sample_ && !is_forced) return;
    next_sample_ = now + interval_;
    const std::size_t allocated = live_bytes_ - adopted_bytes_;
    fall = subtract_or_zero(std::exchange(recent_peak_bytes_, allocated), allocated);
  }
  const AllocatorStats stats = read_stats_();
  const Sample sample{std::chrono::duration<double>(now - start_).count(), stats.live_bytes + fall,
                      stats.reserved_bytes, resident_bytes()};
  const std::lock_guard lock(mutex_);
  samples_.push_back(sample);
  if (samples_.size() < kMaxSamples) return;
  for (std::size_t i = 0; i < kMaxSamples / 2; ++i) {
    samples_[i] = higher(samples_[2 * i], samples_[2 * i + 1]);
  }
  samples_.resize(kMaxSamples / 2);
  interval_ *= 2;
}

History::Summary History::finish(bool at_refusal) {
  running_.set(false);
  sample(true);
  const std::lock_guard lock(mutex_);
  // A refusal that the program outlived for long is not what ended it.
  if (!at_refusal || (refused_ && refused_->upper + reach_ <= time_)) refused_.reset();
  const std::uint64_t moment = refused_ ? refused_->upper : peak_time_;
  const std::uint64_t first = subtract_or_zero(moment, reach_);
  const std::uint64_t end = std::min(time_ + 1, moment + reach_);
  Summary summary{{}, first == 0 && end > time_, origins_.places(), samples_, {}};
  const auto add = [&](Block block, std::uint64_t upper) {
    if (upper <= first || block.lower >= end) return;
    block.lower = std::max(block.lower, first), block.upper = std::min(upper, end);
    summary.blocks.push_back(block);
  };
  for (const Block& block : freed_) add(block, block.upper);
  for (const auto& [address, block] : live_) {
    if (block.size >= kMinRecordedBytes || block.mark != 0) add(block, end);
  }
  std::ranges::sort(summary.blocks, {}, &Block::lower);
  std::ranges::sort(summary.samples, {}, &Sample::seconds);
  if (refused_) summary.refused = summary.blocks.size(), summary.blocks.push_back(*refused_);
  return summary;
}

void History::after_fork_in_child() noexcept {
  running_.set(false);
  mutex_.unlock();
}

}  // namespace memstow::step

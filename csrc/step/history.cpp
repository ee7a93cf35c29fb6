#include "step/history.h"

#include <algorithm>
#include <cstdio>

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

void History::count_allocation(void* block, std::size_t bytes) noexcept try {
  if (bytes < kMinRecordedBytes) return;
  const std::string place = read_origin_ ? read_origin_() : "";
  {
    const std::lock_guard lock(mutex_);
    live_[block] = {bytes, time_++, 0, origins_.number_of(place)};
    recent_peak_bytes_ = std::max(recent_peak_bytes_, live_bytes_ += bytes);
    if (live_bytes_ > peak_bytes_) peak_bytes_ = live_bytes_, peak_time_ = time_;
  }
  sample(false);
} catch (const std::bad_alloc&) {
  // The block is left out of the report.
}

void History::count_free(void* block) noexcept try {
  if (heap_.is_small(block)) return;
  // Sample before the live bytes fall, since by now the block's pages have been written.
  sample(false);
  const std::lock_guard lock(mutex_);
  const auto entry = live_.extract(block);
  if (!entry) return;
  live_bytes_ -= entry.mapped().size;
  entry.mapped().upper = time_++;
  freed_.push_back(entry.mapped());
  if (freed_.size() > 4 * reach_) drop_far_from_peak();
} catch (const std::bad_alloc&) {
  // The block is left out of the report.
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
    fall = subtract_or_zero(std::exchange(recent_peak_bytes_, live_bytes_), live_bytes_);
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

History::Summary History::finish() {
  running_.set(false);
  sample(true);
  const std::lock_guard lock(mutex_);
  const std::uint64_t first = subtract_or_zero(peak_time_, reach_);
  const std::uint64_t end = std::min(time_, peak_time_ + reach_);
  Summary summary{{}, first == 0 && end == time_, origins_.places(), samples_};
  const auto add = [&](Block block, std::uint64_t upper) {
    if (upper <= first || block.lower >= end) return;
    summary.blocks.push_back(
        {block.size, std::max(block.lower, first), std::min(upper, end), block.origin});
  };
  for (const Block& block : freed_) add(block, block.upper);
  for (const auto& [address, block] : live_) add(block, end);
  std::ranges::sort(summary.blocks, {}, &Block::lower);
  std::ranges::sort(summary.samples, {}, &Sample::seconds);
  return summary;
}

void History::after_fork_in_child() noexcept {
  running_.set(false);
  mutex_.unlock();
}

}  // namespace memstow::step

#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>

namespace memstow {

// Derives two independent peaks from an allocator's one running peak of live bytes. The user reads
// one through stats() and reset_peak(), and memstow's measurements read the other through
// take_usage().
//
// The allocator restarts its running peak after reset() and take(), so each of those saves the old
// value for the other reader. Not thread-safe: the allocator's lock guards it.
class SharedPeak {
 public:
  // The user's peak.
  std::size_t read(std::size_t running) const { return std::max(running, saved_for_stats_); }

  // Restarts the user's peak.
  void reset(std::size_t running) {
    saved_for_usage_ = std::max(saved_for_usage_, running);
    saved_for_stats_ = 0;
  }

  // Returns the peak since the last take(), and restarts it.
  std::size_t take(std::size_t running) {
    saved_for_stats_ = read(running);
    return std::max(running, std::exchange(saved_for_usage_, 0));
  }

 private:
  std::size_t saved_for_stats_ = 0;
  std::size_t saved_for_usage_ = 0;
};

}  // namespace memstow

#pragma once

#include <pthread.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

namespace memstow {

// Learns how much of a big block each place in the program really writes. Kernels often ask for a
// worst-case workspace and use part of it. A wrong forecast costs memory or time, never data.
class WriteForecast {
 public:
  using Site = std::size_t;

  // The depth of the stack tells call paths apart nearly as well as a backtrace, and costs nothing.
  // A thread's descriptor lies at the top of its stack, so threads agree on it.
  [[gnu::always_inline]] static Site current_site() {
    const auto frame = reinterpret_cast<std::uintptr_t>(__builtin_frame_address(0));
    return (std::uintptr_t{pthread_self()} - frame) / 16 % kSiteCount;
  }

  bool writes_everything(Site site) const { return sites_[site].percent > kHollowPercent; }

  // Whether it touches many pages a little, which huge pages would round up.
  bool scatters(Site site) const { return sites_[site].scatters; }

  // For a site not seen yet, all of them.
  std::size_t expected_pages(Site site, std::size_t pages) const {
    return sites_[site].seen ? (pages * sites_[site].percent + 50) / 100 : pages;
  }

  void record(Site site, std::size_t written_pages, std::size_t pages, bool scattered) {
    const auto percent = static_cast<std::uint8_t>(written_pages * 100 / pages);
    sites_[site] = {true, sites_[site].scatters || scattered,
                    std::max(sites_[site].percent, percent)};
  }

 private:
  static constexpr std::size_t kSiteCount = 4096;
  static constexpr std::uint8_t kHollowPercent = 90;

  struct History {
    bool seen;
    bool scatters;
    std::uint8_t percent;  // the most that any of its blocks had written
  };
  std::array<History, kSiteCount> sites_{};
};

}  // namespace memstow

#pragma once

#include <pthread.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>

namespace memstow {

// A record of how much of their pages the large blocks from one call site have written. Kernels
// often ask for a worst-case workspace and use only part of it. A wrong forecast costs memory or
// time, but never loses data.
class SiteHistory {
 public:
  struct Outcome {
    std::size_t pages;
    std::size_t written;
    std::size_t leading;  // written without a gap from the start, early on
    bool scattered;       // many pages touched a little, which huge pages would round up
  };

  void record(const Outcome& outcome) {
    const auto pages = static_cast<float>(outcome.pages);
    most_pages_ = std::max(most_pages_, pages);
    written_share_ = std::max(written_share_, static_cast<float>(outcome.written) / pages);
    leading_share_ = static_cast<float>(outcome.leading) / pages;
    scatters_ |= outcome.scattered;
  }

  bool writes_everything() const { return written_share_ > 0.9f; }
  bool scatters() const { return scatters_; }
  // Whether a block is clearly smaller than this site's largest. Such a block is unlikely to be
  // live at the program's peak, which comes with its largest shapes.
  bool is_well_below_its_largest(std::size_t pages) const {
    return static_cast<float>(pages) < 0.85f * most_pages_;
  }
  // How many of a block's pages it is forecast to write. With no history, all of them.
  std::size_t expected_pages(std::size_t pages) const {
    return most_pages_ > 0 ? share_of(pages, written_share_) : pages;
  }
  // How many pages at a block's start it is forecast to write early.
  std::size_t leading_pages(std::size_t pages) const { return share_of(pages, leading_share_); }

 private:
  static std::size_t share_of(std::size_t pages, float share) {
    return static_cast<std::size_t>(std::lround(static_cast<float>(pages) * share));
  }

  float most_pages_ = 0;
  float written_share_ = 0;
  float leading_share_ = 0;
  bool scatters_ = false;
};

// A table of SiteHistory by call site.
class WriteForecast {
 public:
  // The history of the caller's call site. A site is identified by the depth of the stack, which
  // separates call paths nearly as well as a backtrace and costs nothing. Depth is measured from
  // the thread's descriptor, at the top of its stack, so it is the same on every thread.
  [[gnu::always_inline]] SiteHistory& current_site() {
    const auto frame = reinterpret_cast<std::uintptr_t>(__builtin_frame_address(0));
    return sites_[(std::uintptr_t{pthread_self()} - frame) / 16 % sites_.size()];
  }

 private:
  std::array<SiteHistory, 4096> sites_{};
};

}  // namespace memstow

#pragma once

#include <atomic>
#include <cstdint>

namespace memstow {

// The number of SlowPathFlags that are on. The heap's fast path runs only while it is zero, and so
// checks every flag with one load.
using SlowPathCount = std::atomic<std::uint32_t>;

// A switch that keeps all threads off the heap's fast path while it is on. The meter, for example,
// sets one so that it sees every allocation.
class SlowPathFlag {
 public:
  explicit SlowPathFlag(SlowPathCount& count) : count_(count) {}

  bool is_on() const { return is_on_.load(std::memory_order_acquire); }
  void set(bool on) {
    if (is_on_.exchange(on) != on) on ? ++count_ : --count_;
  }

 private:
  SlowPathCount& count_;
  std::atomic<bool> is_on_ = false;
};

}  // namespace memstow

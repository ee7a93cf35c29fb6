#pragma once

#include <atomic>
#include <cstdint>

namespace memstow {

// How many reasons there are to turn threads away from a heap's fastest path, which then needs a
// single look for all of them.
using DetourCount = std::atomic<std::uint32_t>;

// One such reason.
class Detour {
 public:
  explicit Detour(DetourCount& count) : count_(count) {}

  bool is_on() const { return is_on_.load(std::memory_order_acquire); }
  void set(bool on) {
    if (is_on_.exchange(on) != on) on ? ++count_ : --count_;
  }

 private:
  DetourCount& count_;
  std::atomic<bool> is_on_ = false;
};

}  // namespace memstow

#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>

namespace memstow {

// Lets two readers restart one running peak, each without disturbing the other. The user reads it
// through stats() and reset_peak(), and memstow's own budgets through take_usage(). Each call is
// given the running peak, and after reset() or take() the allocator restarts it from live bytes.
class SharedPeak {
 public:
  std::size_t read(std::size_t running) const { return std::max(running, owed_to_user_); }

  void reset(std::size_t running) {
    owed_to_budgets_ = std::max(owed_to_budgets_, running);
    owed_to_user_ = 0;
  }

  std::size_t take(std::size_t running) {
    owed_to_user_ = read(running);
    return std::max(running, std::exchange(owed_to_budgets_, 0));
  }

 private:
  std::size_t owed_to_user_ = 0;
  std::size_t owed_to_budgets_ = 0;
};

}  // namespace memstow

#pragma once

#include <chrono>
#include <functional>

namespace memstow {

// A time limit for a long search, through which the caller can also interrupt it.
class Deadline {
 public:
  // `poll` is called some twenty times a second, and may throw to abandon the search.
  explicit Deadline(double seconds, std::function<void()> poll = {})
      : seconds_(seconds), poll_(std::move(poll)) {}

  // Reads the clock, so call it after each stretch of work and not in an inner loop.
  bool passed() {
    const double elapsed =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
    if (poll_ && elapsed >= next_poll_) {
      next_poll_ = elapsed + 0.05;
      poll_();
    }
    return elapsed >= seconds_;
  }

 private:
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  const double seconds_;
  double next_poll_ = 0.05;
  std::function<void()> poll_;
};

}  // namespace memstow

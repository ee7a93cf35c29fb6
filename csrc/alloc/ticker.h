#pragma once

#include <pthread.h>

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

namespace memstow {

// A background thread that calls `tick` while holding `mutex`; `tick` says how long to sleep next.
class Ticker {
 public:
  using Tick = std::function<std::chrono::nanoseconds()>;

  // Starts the thread. Returns null if the process is short of threads or memory, and the caller
  // may try again later.
  static std::unique_ptr<Ticker> try_start(std::mutex& mutex, Tick tick) noexcept;
  // Drops a ticker in a forked child. Its thread does not exist there and cannot be joined, so the
  // object is leaked.
  static void abandon_after_fork(std::unique_ptr<Ticker>& ticker) noexcept {
    static_cast<void>(ticker.release());
  }
  // The time between ticks that suits releasing memory after `idle_time`.
  static std::chrono::nanoseconds interval_for(std::optional<std::chrono::nanoseconds> idle_time);

  // The caller must not hold the mutex.
  ~Ticker();

  void tick_now() { wake_.notify_one(); }

 private:
  Ticker(std::mutex& mutex, Tick tick);
  static void* run(void* self);

  std::mutex& mutex_;
  Tick tick_;
  std::condition_variable wake_;
  bool stopping_ = false;
  pthread_t thread_{};
};

}  // namespace memstow

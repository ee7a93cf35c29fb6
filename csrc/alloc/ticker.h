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

  // Null if the process is short of threads or memory, so that the caller can try again later.
  static std::unique_ptr<Ticker> try_start(std::mutex& mutex, Tick tick) noexcept;
  // How often to look for what has been idle this long.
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

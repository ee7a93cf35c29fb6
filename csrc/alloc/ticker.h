#pragma once

#include <pthread.h>

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>

namespace memstow {

// A background thread that calls `tick` while holding `mutex`; `tick` says how long to sleep next.
class Ticker {
 public:
  using Tick = std::function<std::chrono::nanoseconds()>;

  // Throws std::system_error if no thread can be started.
  Ticker(std::mutex& mutex, Tick tick);
  // The caller must not hold the mutex.
  ~Ticker();

  void tick_now() { wake_.notify_one(); }

 private:
  static void* run(void* self);

  std::mutex& mutex_;
  Tick tick_;
  std::condition_variable wake_;
  bool stopping_ = false;
  pthread_t thread_{};
};

}  // namespace memstow

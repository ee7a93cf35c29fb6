#include "alloc/ticker.h"

#include <algorithm>
#include <csignal>
#include <system_error>

namespace memstow {

std::unique_ptr<Ticker> Ticker::try_start(std::mutex& mutex, Tick tick) noexcept try {
  return std::unique_ptr<Ticker>(new Ticker(mutex, std::move(tick)));
} catch (const std::exception&) {
  return nullptr;
}

std::chrono::nanoseconds Ticker::interval_for(std::optional<std::chrono::nanoseconds> idle_time) {
  using namespace std::chrono_literals;
  return idle_time ? std::clamp<std::chrono::nanoseconds>(*idle_time / 8, 10ms, 10s) : 1h;
}

Ticker::Ticker(std::mutex& mutex, Tick tick) : mutex_(mutex), tick_(std::move(tick)) {
  // The thread inherits a mask that blocks every signal, so the program's handlers never run on it.
  sigset_t all, previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  const int error = pthread_create(&thread_, nullptr, &Ticker::run, this);
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  if (error != 0) throw std::system_error(error, std::generic_category());
}

Ticker::~Ticker() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  pthread_join(thread_, nullptr);
}

void* Ticker::run(void* self) {
  pthread_setname_np(pthread_self(), "memstow-idle");
  Ticker& ticker = *static_cast<Ticker*>(self);
  std::unique_lock lock(ticker.mutex_);
  while (!ticker.stopping_) ticker.wake_.wait_for(lock, ticker.tick_());
  return nullptr;
}

}  // namespace memstow

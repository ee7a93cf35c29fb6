#pragma once

#include <mutex>

namespace memstow {

// An object that is told about fork(). It takes its locks before the fork and frees them after, so
// that the child never inherits a lock held by a thread that it lacks.
class ForkAware {
 public:
  virtual void before_fork() noexcept = 0;
  virtual void after_fork_in_parent() noexcept = 0;
  virtual void after_fork_in_child() noexcept = 0;

 protected:
  ~ForkAware() = default;
};

// Register an object once it is fully built, and unregister it before any of it is destroyed.
void watch_forks(ForkAware& object);
void stop_watching_forks(ForkAware& object);

// A mutex that is held across fork(), for an object that has nothing else to do at a fork.
class ForkSafeMutex final : public std::mutex, private ForkAware {
 public:
  ForkSafeMutex() { watch_forks(*this); }
  ~ForkSafeMutex() { stop_watching_forks(*this); }

 private:
  void before_fork() noexcept override { lock(); }
  void after_fork_in_parent() noexcept override { unlock(); }
  void after_fork_in_child() noexcept override { unlock(); }
};

}  // namespace memstow

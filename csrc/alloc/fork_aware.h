#pragma once

namespace memstow {

// An object with locks that must be whole on both sides of fork().
class ForkAware {
 public:
  virtual void before_fork() noexcept = 0;
  virtual void after_fork_in_parent() noexcept = 0;
  virtual void after_fork_in_child() noexcept = 0;

 protected:
  ~ForkAware() = default;
};

// Call these once the object is complete, and before any of it is destroyed.
void watch_forks(ForkAware& object);
void stop_watching_forks(ForkAware& object);

}  // namespace memstow

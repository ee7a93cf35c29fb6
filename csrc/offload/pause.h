#pragma once

namespace memstow::offload {

// Holds every other thread of the process still, so that none can write to pages while they are
// copied and replaced. A thread that is in a system call finishes it first, or is interrupted as by
// any signal. Protecting the pages would not do, since a system call that wrote there would fail.
//
// It uses the signal by which glibc makes all threads act on setuid(). No thread can block that
// one, and every library has to tolerate it already.
//
// A held thread may have any lock, malloc's too. So during a pause, make only system calls. There
// can be one pause at a time, and the process must have started a thread before.
class Pause {
 public:
  Pause() noexcept;
  Pause(const Pause&) = delete;
  ~Pause();

  // False if some thread could not be held, or if a device may write to the process's pages.
  explicit operator bool() const { return is_complete_; }

  // Lets the calling thread run during pauses, for as long as this lives. It must write to no
  // block.
  class Exemption {
   public:
    Exemption() noexcept;
    Exemption(const Exemption&) = delete;
    ~Exemption();
  };
  static void forget_exemptions_after_fork() noexcept;

 private:
  bool is_complete_ = false;
};

}  // namespace memstow::offload

#pragma once

#include <cstdint>
#include <stdexcept>

namespace memstow {

// A handle, as CUDA's. 0 and 1 both stand for the default stream.
using Stream = std::uintptr_t;
inline constexpr Stream kDefaultStream = 1;
// It means another stream on each thread. The default stream waits for all of those.
inline constexpr Stream kPerThreadStream = 2;

// A device cannot be opened, or cannot do what was asked of it.
class DeviceFailure : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The queues of a device that works behind the program's back. Thread-safe.
class Streams {
 public:
  using Event = void*;

  // Marks all that is queued on the stream so far. Null on failure.
  virtual Event record(Stream stream) noexcept = 0;
  virtual void recycle(Event event) noexcept = 0;
  // False for that of another device's stream, which settle() does not wait for.
  virtual bool is_own(Event event) const noexcept = 0;
  virtual bool has_passed(Event event) noexcept = 0;
  // Makes the stream's later work wait. False on failure.
  virtual bool wait(Stream stream, Event event) noexcept = 0;
  // Throws DeviceFailure if memory cannot be handed to this stream now.
  virtual void require_usable(Stream stream) = 0;

  // Frees are numbered, so that it can be told which came before the device was last idle.
  virtual std::uint64_t count_free() noexcept = 0;
  virtual std::uint64_t settled_frees() const noexcept = 0;
  // Waits for all work, unless nothing was freed since the last wait. False on failure.
  virtual bool settle() noexcept = 0;

 protected:
  ~Streams() = default;
};

}  // namespace memstow

#pragma once

#include <cstdint>
#include <stdexcept>

namespace memstow {

// A stream handle, with CUDA's values. 0 and 1 both mean the default stream.
using Stream = std::uintptr_t;
inline constexpr Stream kDefaultStream = 1;
// CUDA's per-thread default stream, which is a different stream on each thread. The default stream
// waits for all of them.
inline constexpr Stream kPerThreadStream = 2;

// A number for each stream that allocates. Bytes that one lane has freed go to another only after
// the whole device has been synchronized. A device without streams has only kNoLane.
using Lane = std::uint16_t;
inline constexpr Lane kNoLane = 0, kFirstLane = 1;

// The error for a device that cannot be opened, or cannot do what was asked of it.
class DeviceFailure : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Streams and events of an asynchronous device. Thread-safe.
class Streams {
 public:
  using Event = void*;

  // Records an event that completes after all work queued on the stream so far. Null on failure.
  virtual Event record(Stream stream) noexcept = 0;
  // Takes back an event that is no longer needed.
  virtual void recycle(Event event) noexcept = 0;
  // Whether the event is on one of this device's streams. Synchronizing waits only for those.
  virtual bool is_own(Event event) const noexcept = 0;
  virtual bool is_complete(Event event) noexcept = 0;
  // Makes the stream's later work wait for the event. False on failure.
  virtual bool wait(Stream stream, Event event) noexcept = 0;
  // Throws DeviceFailure if memory cannot be handed to this stream now.
  virtual void require_usable(Stream stream) = 0;

  // Counts a free and returns its number. No work can still be using a block whose number is at
  // most synchronized_frees().
  virtual std::uint64_t count_free() noexcept = 0;
  virtual std::uint64_t synchronized_frees() const noexcept = 0;
  // Waits for all of the device's work, unless nothing was freed since the last wait. False on
  // failure.
  virtual bool synchronize_if_needed() noexcept = 0;

 protected:
  ~Streams() = default;
};

}  // namespace memstow

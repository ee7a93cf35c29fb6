#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "alloc/fork_aware.h"
#include "device/streams.h"

namespace memstow {

// Makes it safe to reuse blocks on an asynchronous device, where a block is freed before the
// kernels that use it have run. It works with any allocator. Thread-safe.
//
// A freed block returns to its allocator at once, and an event is recorded on its stream. The same
// stream may reuse those bytes directly, and any other stream first waits for the event. While only
// one stream is in use, no events are recorded.
//
// A block that other streams have also used is held back until their events are complete, so that
// its own stream never waits for them.
class StreamTracker {
 public:
  explicit StreamTracker(Streams& streams) : streams_(streams) {}

  // These three may throw DeviceFailure or std::bad_alloc, which leaves the block as it was.

  // Checks, before an allocation, that the stream may be given memory.
  void prepare(Stream stream);
  // Starts tracking a new block. Its stream waits for any other stream that last used those bytes.
  void on_allocate(void* block, std::size_t bytes, Stream stream);
  // Makes a block's stream wait for its other users, so that it can be reused without being freed.
  void wait_for_other_streams(void* block);

  // Notes that work on `stream` may use the block too, like PyTorch's record_stream. `address` may
  // lie anywhere in the block, and an unknown one is ignored.
  //
  // If the stream is a DLPack consumer's, it is made to wait for the block's own stream. A consumer
  // may destroy its stream at any time, so the handle is not used again, and freeing the block
  // needs a device synchronization.
  void record_stream(void* address, Stream stream, bool is_consumer);
  // Stops tracking a block. Returns false if it is held back, and must not go to its allocator yet.
  bool on_free(void* block) noexcept;
  // Returns a held block that may now go back to its allocator, or null. With `may_wait`, it
  // synchronizes the device for a block that has no event to poll.
  void* take_finished(bool may_wait) noexcept;

 private:
  struct Event;
  struct FreedRange {
    std::uintptr_t end;
    std::shared_ptr<Event> event;
  };
  struct Block {
    void* data;
    std::size_t bytes;
    Stream stream;
    std::vector<Stream> other_streams = {};
    bool has_consumer = false;
    // The events that a held block waits for. If there are none, it waits for a synchronization.
    std::vector<std::shared_ptr<Event>> awaited = {};
    std::uint64_t free_number = 0;
  };
  using Blocks = std::list<Block>;

  // These need mutex_.
  std::shared_ptr<Event> record_event(Stream stream, std::uint64_t free_number);
  bool is_complete(Event& event) noexcept;
  void make_wait(Stream later, Event* earlier);
  void synchronize();
  void wait_for_freed_ranges(std::uintptr_t first, std::uintptr_t end, Stream stream);
  void prune_freed_ranges() noexcept;

  Streams& streams_;
  ForkSafeMutex mutex_;  // never held while calling an allocator
  Blocks live_, held_;
  std::map<void*, Blocks::iterator> by_address_;
  std::map<std::uintptr_t, FreedRange> freed_ranges_;
  std::size_t prune_at_ = 0;
  Stream sole_stream_ = 0;
  bool has_several_streams_ = false;
};

}  // namespace memstow

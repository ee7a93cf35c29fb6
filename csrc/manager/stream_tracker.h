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
// It keeps PyTorch's promise that a block is reused only on the stream that made it: each stream
// has a lane, which the allocators keep apart. Programs rely on that. They use a block on another
// stream, free it, and only later make its own stream wait for that use.
//
// A block that was reported to be used on other streams is held back until their events are
// complete, so that its own stream never waits for them.
class StreamTracker {
 public:
  explicit StreamTracker(Streams& streams) : streams_(streams) {}

  // These three may throw DeviceFailure or std::bad_alloc, which leaves the block as it was.

  // Checks, before an allocation, that the stream may be given memory, and returns its lane.
  Lane prepare(Stream stream);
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

  Streams& streams_;
  ForkSafeMutex mutex_;  // never held while calling an allocator
  Blocks live_, held_;
  std::map<void*, Blocks::iterator> by_address_;
  // By stream, and for the per-thread stream by thread too.
  std::map<std::pair<Stream, std::uint64_t>, Lane> lanes_;
};

}  // namespace memstow

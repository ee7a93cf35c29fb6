#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "alloc/fork_aware.h"
#include "device/streams.h"

namespace memstow {

// Lets any allocator serve a device on which a block is freed before its kernels have run.
//
// A freed block goes back to its allocator at once, and leaves a mark on its bytes: an event on its
// stream. The same stream may reuse them with no more ado, and another is made to wait for the
// mark. While all is on one stream there are no marks.
//
// A block that other streams have used too is held back until their events have passed, so that
// its own stream never waits for them. Thread-safe.
class StreamGuard final : private ForkAware {
 public:
  explicit StreamGuard(Streams& streams) : streams_(streams) { watch_forks(*this); }
  ~StreamGuard() { stop_watching_forks(*this); }

  // These three throw DeviceFailure or std::bad_alloc, and then the block is as it was.
  // Before a block is asked for.
  void prepare(Stream stream);
  // For a block that its allocator has just handed out.
  void adopt(void* block, std::size_t bytes, Stream stream);
  // For a block that is lent again without being freed: its stream waits for its other users.
  void reclaim(void* block);

  // Work on this stream may touch the block too. Any address in it will do, and an unknown one is
  // ignored. The stream of a DLPack consumer is made to wait for the block's own, and since it may
  // be destroyed at any time, is never used again: only an idle device shows that it has finished.
  void share(void* address, Stream stream, bool is_consumer);
  // Says whether the block may go back to its allocator now.
  bool retire(void* block) noexcept;
  // A block that was held back and may go now, or null.
  // With `may_wait`, it waits for the device where nothing else can free a block.
  void* take_finished(bool may_wait) noexcept;

 private:
  struct Mark;
  struct Marked {
    std::uintptr_t end;
    std::shared_ptr<Mark> mark;
  };
  struct Block {
    void* data;
    std::size_t bytes;
    Stream stream;
    std::vector<Stream> sharers = {};
    bool has_consumer = false;
    // Once it is held back. With no events, only an idle device frees it.
    std::vector<std::shared_ptr<Mark>> awaited = {};
    std::uint64_t free_number = 0;
  };
  using Blocks = std::list<Block>;

  // These need mutex_.
  std::shared_ptr<Mark> mark(Stream stream, std::uint64_t free_number);
  bool has_passed(Mark& mark) noexcept;
  void order(Stream later, Mark* earlier);
  void settle();
  void clear_marks(std::uintptr_t first, std::uintptr_t end, Stream stream);
  void prune_marks() noexcept;

  void before_fork() noexcept override { mutex_.lock(); }
  void after_fork_in_parent() noexcept override { mutex_.unlock(); }
  void after_fork_in_child() noexcept override { mutex_.unlock(); }

  Streams& streams_;
  std::mutex mutex_;  // never held while calling an allocator
  Blocks live_, held_;
  std::map<void*, Blocks::iterator> by_address_;
  std::map<std::uintptr_t, Marked> marks_;
  std::size_t prune_at_ = 0;
  Stream sole_stream_ = 0;
  bool has_several_streams_ = false;
};

}  // namespace memstow

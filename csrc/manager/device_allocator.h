#pragma once

#include <array>

#include "alloc/pool/pool.h"
#include "manager/leak_watch.h"
#include "manager/meter.h"
#include "manager/stream_tracker.h"
#include "manager/workspace.h"
#include "step/history.h"
#include "step/stepper.h"

namespace memstow {

// Who asks for a block, and on which stream.
struct Caller {
  Caller(Source of, Stream on = kDefaultStream, bool step_worker = false)
      : source(of), stream(on), is_step_worker(step_worker) {}

  Source source;
  Stream stream;
  bool is_step_worker;  // see Stepper::allocate()
};

// The entry point for all of one device's allocations, from hooks and from Python. It owns one
// allocator of each kind, and the observers that see their blocks: the meter, the history and the
// leak watch. Thread-safe. It must outlive its blocks.
class DeviceAllocator {
 public:
  explicit DeviceAllocator(Device& device);

  Device& device() const { return device_; }
  Heap& heap() { return heap_; }
  Pool& pool(Kind kind) { return pools_[static_cast<std::size_t>(kind) - 1]; }
  Allocator& of_kind(Kind kind);
  void configure(Kind kind, const PoolSettings& settings);
  step::Stepper& stepper() { return stepper_; }
  step::History& history() { return history_; }
  Meter& meter() { return meter_; }
  LeakWatch& leak_watch() { return leak_watch_; }
  Workspaces& workspaces() { return workspaces_; }

  // Allocates from one kind. If that runs out, every kind's cache is released before it throws.
  void* allocate(Kind kind, Request request, Caller caller);
  // Frees a block of any kind. Returns false for a pointer that no allocator here made.
  bool deallocate(void* block) noexcept;

  // The heap's fast path. It can skip the stepper, which records no small block, and the observers,
  // since each sets a SlowPathFlag while it runs.
  void* try_allocate(Kind kind, std::size_t bytes) noexcept {
    if (kind != Kind::kHeap) [[unlikely]]
      return nullptr;
    return heap_.try_allocate(bytes);
  }
  void* try_allocate_tiny(Kind kind, std::size_t bytes) noexcept {
    return kind == Kind::kHeap ? heap_.try_allocate_tiny(bytes) : nullptr;
  }
  bool try_deallocate(void* block) noexcept { return heap_.try_deallocate(block); }

  // Like realloc(), for host memory. If it throws, the block is unchanged. Returns null for a
  // pointer that no allocator here made.
  void* reallocate(Kind kind, void* block, Request request);
  // Allocates a block that is freed when its last owner lets go.
  Memory allocate_shared(Kind kind, Request request, Caller caller);
  // Makes a block from allocate_shared() return to the device, and not to a cache, when it is
  // freed.
  static void bypass_cache(const Memory& memory);
  // Allocates a heap block that no step or observer sees.
  Memory allocate_untracked(std::size_t bytes, Stream stream);

  // See StreamTracker for these two. They do nothing on a device without streams.
  void record_stream(void* block, Stream stream, bool is_consumer);
  void wait_for_other_streams(void* block, Stream stream);
  // Frees the blocks that were waiting for other streams, where those streams have finished.
  // Returns whether there were any.
  bool process_events(bool may_wait = false) noexcept;

  // These cover all kinds. Each peak is the sum of theirs.
  AllocatorStats stats();
  void reset_peak();
  LiveUsage take_usage();
  // See Heap::live_bytes().
  std::size_t live_bytes();
  // The requested size of the live block that starts at `block`, or else 0. Any address is safe. A
  // freed block counts as live while it waits for other streams.
  std::size_t size_of(void* block) noexcept;
  std::size_t release();
  std::size_t release(Kind kind);

 private:
  struct Deleter;

  template <typename Allocate>
  void* retry_after_release(Allocate allocate);
  template <typename Allocate>
  void* on_stream(Stream stream, Request request, Allocate allocate);
  bool release_for_retry();
  bool free_unused_blocks();
  bool end_tracking(void* block) noexcept;
  bool give_back(void* block) noexcept;
  void report_allocation(void* block, std::size_t bytes, Source source) noexcept;
  void report_usage(void* block, std::size_t bytes) noexcept;
  void report_free(void* block) noexcept;

  Device& device_;
  Heap heap_;
  std::array<Pool, 3> pools_;
  step::Stepper stepper_;
  step::History history_;
  Meter meter_;
  LeakWatch leak_watch_;
  Workspaces workspaces_;
  std::optional<StreamTracker> stream_tracker_;
};

}  // namespace memstow

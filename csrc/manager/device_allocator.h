#pragma once

#include <array>

#include "alloc/pool/pool.h"
#include "manager/leak_watch.h"
#include "manager/meter.h"
#include "manager/stream_guard.h"
#include "manager/workspace.h"
#include "step/history.h"
#include "step/stepper.h"

namespace memstow {

// Who asks for a block.
struct Caller {
  Caller(Source of, Stream on = kDefaultStream, bool works_for_steps = false)
      : source(of), stream(on), is_delegate(works_for_steps) {}

  Source source;
  Stream stream;
  bool is_delegate;  // as Stepper::allocate() takes it
};

// One device's allocators, one of each kind, and all that watches them. Every hook and every
// direct block goes through here. Thread-safe. It must outlive its blocks.
class DeviceAllocator {
 public:
  explicit DeviceAllocator(Device& device);

  Device& device() const { return device_; }
  Pool& pool(Kind kind) { return pools_[static_cast<std::size_t>(kind) - 1]; }
  Allocator& allocator(Kind kind);
  void configure(Kind kind, const PoolSettings& settings);
  step::Stepper& stepper() { return stepper_; }
  step::History& history() { return history_; }
  Meter& meter() { return meter_; }
  LeakWatch& leak_watch() { return leak_watch_; }
  Workspaces& workspaces() { return workspaces_; }

  // When the kind runs out, what the others have cached is released before it gives up.
  void* allocate(Kind kind, Request request, Caller caller);
  // False for a pointer that no allocator here made.
  bool deallocate(void* block) noexcept;

  // As the heap's. No step records a small block, and each watcher is a detour.
  void* try_allocate(Kind kind, std::size_t bytes) noexcept {
    if (kind != Kind::kHeap) [[unlikely]]
      return nullptr;
    return heap_.try_allocate(bytes);
  }
  bool try_deallocate(void* block) noexcept { return heap_.try_deallocate(block); }

  // As realloc, for host memory. If it throws, the block is as it was. Null for a foreign pointer.
  void* reallocate(Kind kind, void* block, Request request);
  // The result frees the block with its last owner.
  Memory allocate_shared(Kind kind, Request request, Caller caller);
  // Has a block from allocate_shared() go back to the device when its time comes.
  static void bypass_cache(const Memory& memory);
  // From the heap, and seen by no step or watcher.
  Memory allocate_unseen(std::size_t bytes, Stream stream);

  // As StreamGuard's. They do nothing on a device without streams.
  void share(void* block, Stream stream, bool is_consumer);
  void reclaim(void* block, Stream stream);
  // Frees the blocks that were held back for other streams, as far as those have finished.
  // Says whether there were any.
  bool collect(bool may_wait = false) noexcept;

  // These cover all kinds. Each peak is the sum of theirs.
  AllocatorStats stats();
  void reset_peak();
  LiveUsage take_usage();
  // The bytes that were requested for a live block; 0 for a pointer that no allocator here made.
  std::size_t size_of(void* block) noexcept;
  std::size_t release();
  std::size_t release(Kind kind);

 private:
  struct Freer;

  template <typename Allocate>
  void* with_room(Allocate allocate);
  template <typename Allocate>
  void* on_stream(Stream stream, std::size_t bytes, Allocate allocate);
  bool make_room();
  bool drop_idle_holds();
  bool take_back(void* block) noexcept;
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
  std::optional<StreamGuard> guard_;
};

}  // namespace memstow

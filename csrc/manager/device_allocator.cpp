#include "manager/device_allocator.h"

#include <cstring>

namespace memstow {
namespace {

constexpr Kind kKinds[] = {Kind::kHeap, Kind::kNaive, Kind::kPooled, Kind::kRounded};

}  // namespace

// The deleter of a block from allocate_shared() or allocate_untracked().
struct DeviceAllocator::Deleter {
  void operator()(void* block) const noexcept {
    if (!bypasses_cache) return static_cast<void>(owner.deallocate(block));
    if (owner.end_tracking(block)) owner.of_kind(kind).deallocate_directly(block);
  }

  DeviceAllocator& owner;
  Kind kind;
  bool bypasses_cache = false;
};

DeviceAllocator::DeviceAllocator(Device& device)
    : device_(device),
      heap_(device),
      pools_{Pool(device, Kind::kNaive), Pool(device, Kind::kPooled), Pool(device, Kind::kRounded)},
      stepper_(heap_),
      history_(heap_, [this] { return stats(); }),
      meter_(heap_.slow_path_count()),
      leak_watch_(heap_.slow_path_count()),
      workspaces_(*this) {
  if (Streams* const streams = device.streams()) stream_tracker_.emplace(*streams);
}

void DeviceAllocator::configure(Kind kind, const PoolSettings& settings) {
  if (kind == Kind::kHeap) return heap_.configure({settings.memory, settings.idle_time});
  pool(kind).configure(settings);
}

Allocator& DeviceAllocator::of_kind(Kind kind) {
  if (kind == Kind::kHeap) return heap_;
  return pool(kind);
}

// Calls `allocate`. If that runs out of memory, it releases all that is cached and calls it once
// more.
template <typename Allocate>
void* DeviceAllocator::retry_after_release(Allocate allocate) {
  try {
    return allocate();
  } catch (const OutOfMemory&) {
    if (!release_for_retry()) throw;
  }
  return allocate();
}

// Calls `allocate` with the request, in the lane of `stream`.
template <typename Allocate>
void* DeviceAllocator::on_stream(Stream stream, Request request, Allocate allocate) {
  const auto attempt = [&] { return allocate(request); };
  if (!stream_tracker_ || request.bytes == 0) return retry_after_release(attempt);
  request.lane = stream_tracker_->prepare(stream);
  process_events(true);
  void* const block = retry_after_release(attempt);
  try {
    stream_tracker_->on_allocate(block, request.bytes, stream);
  } catch (...) {
    stepper_.forget(block);
    give_back(block);
    throw;
  }
  return block;
}

// Frees and releases all that it can, and returns whether a retry could succeed. Freeing a block
// can make room even if no page is released.
bool DeviceAllocator::release_for_retry() {
  const bool has_freed = free_unused_blocks();
  return release() > 0 || has_freed;
}

// Frees idle workspaces, and the blocks that were waiting for other streams. Returns whether there
// were any.
bool DeviceAllocator::free_unused_blocks() {
  const bool has_dropped = workspaces_.drop_idle();
  if (stream_tracker_) device_.streams()->synchronize_if_needed();
  return process_events() || has_dropped;
}

bool DeviceAllocator::process_events(bool may_wait) noexcept {
  bool has_freed = false;
  while (void* const block = stream_tracker_ ? stream_tracker_->take_finished(may_wait) : nullptr)
    has_freed |= give_back(block);
  return has_freed;
}

void* DeviceAllocator::allocate(Kind kind, Request request, Caller caller) {
  // A request that passes a trial's cap is no shortage, so the history does not hear of it.
  if (meter_.is_running()) meter_.admit(request.bytes);
  if (kind != Kind::kHeap || request.use == Use::kInFile) stepper_.note_bypass(request);
  try {
    void* const block = on_stream(caller.stream, request, [&](Request in_lane) {
      if (kind != Kind::kHeap) return pool(kind).allocate(in_lane);
      if (request.use == Use::kInFile) return heap_.allocate(in_lane);
      return stepper_.allocate(in_lane, caller.is_step_worker);
    });
    report_allocation(block, request.bytes, caller.source);
    return block;
  } catch (const OutOfMemory&) {
    if (history_.is_running()) history_.count_refusal(request.bytes);
    throw;
  }
}

bool DeviceAllocator::deallocate(void* block) noexcept {
  return !end_tracking(block) || give_back(block);
}

// Tells the observers and the stepper that a block is freed. Returns false if the block must wait
// for other streams before it goes back to its allocator.
bool DeviceAllocator::end_tracking(void* block) noexcept {
  report_free(block);
  stepper_.forget(block);
  return !stream_tracker_ || stream_tracker_->on_free(block);
}

bool DeviceAllocator::give_back(void* block) noexcept {
  return heap_.deallocate(block) ||
         std::ranges::any_of(pools_, [&](Pool& each) { return each.deallocate(block); });
}

void DeviceAllocator::record_stream(void* block, Stream stream, bool is_consumer) {
  if (stream_tracker_) stream_tracker_->record_stream(block, stream, is_consumer);
}

void DeviceAllocator::wait_for_other_streams(void* block, Stream stream) {
  if (!stream_tracker_) return;
  stream_tracker_->prepare(stream);
  stream_tracker_->wait_for_other_streams(block);
}

// No step records the result, since a block that grows has no single size to plan for. A leak check
// treats the result as the same block.
void* DeviceAllocator::reallocate(Kind kind, void* block, Request request) {
  for (const Kind old_kind : kKinds) {
    const std::size_t old_bytes = of_kind(old_kind).size_of(block);
    if (old_bytes == 0) continue;
    const LeakWatch::SuspendedRecord record = leak_watch_.suspend(block);
    stepper_.forget(block);
    report_free(block);
    void* result = nullptr;
    const auto report = [&](void* at, std::size_t bytes) {
      report_usage(at, bytes);
      leak_watch_.resume(record, at, bytes);
    };
    try {
      if (meter_.is_running()) meter_.admit(request.bytes);
      result = of_kind(old_kind).resize(block, request.bytes);
      if (!result) {
        result = retry_after_release([&] { return of_kind(kind).allocate(request); });
        std::memcpy(result, block, std::min(old_bytes, request.bytes));
        of_kind(old_kind).deallocate(block);
      }
    } catch (const OutOfMemory&) {
      report(block, old_bytes);
      // A failed shrink is no error, since the old block is large enough.
      if (request.bytes <= old_bytes) return block;
      if (history_.is_running()) history_.count_refusal(request.bytes);
      throw;
    }
    report(result, request.bytes);
    return result;
  }
  return nullptr;
}

Memory DeviceAllocator::allocate_shared(Kind kind, Request request, Caller caller) {
  return Memory(allocate(kind, request, caller), Deleter{*this, kind});
}

void DeviceAllocator::bypass_cache(const Memory& memory) {
  if (Deleter* const deleter = std::get_deleter<Deleter>(memory)) deleter->bypasses_cache = true;
}

Memory DeviceAllocator::allocate_untracked(std::size_t bytes, Stream stream) {
  return Memory(on_stream(stream, bytes, [&](Request in_lane) { return heap_.allocate(in_lane); }),
                Deleter{*this, Kind::kHeap});
}

void DeviceAllocator::report_allocation(void* block, std::size_t bytes, Source source) noexcept {
  if (!block) return;
  report_usage(block, bytes);
  if (leak_watch_.is_running()) leak_watch_.count_allocation(block, bytes, source);
}

void DeviceAllocator::report_usage(void* block, std::size_t bytes) noexcept {
  if (meter_.is_running()) meter_.count_allocation(block, bytes);
  if (history_.is_running()) history_.count_allocation(block, bytes);
}

void DeviceAllocator::report_free(void* block) noexcept {
  if (meter_.is_running()) meter_.count_free(block);
  if (history_.is_running()) history_.count_free(block);
  if (leak_watch_.is_running()) leak_watch_.count_free(block);
}

AllocatorStats DeviceAllocator::stats() {
  AllocatorStats total;
  for (const Kind kind : kKinds) {
    const AllocatorStats part = of_kind(kind).stats();
    total.live_bytes += part.live_bytes;
    total.peak_live_bytes += part.peak_live_bytes;
    total.reserved_bytes += part.reserved_bytes;
    total.peak_reserved_bytes += part.peak_reserved_bytes;
    total.allocations += part.allocations;
    total.device_calls += part.device_calls;
    total.page_moves += part.page_moves;
  }
  return total;
}

void DeviceAllocator::reset_peak() {
  for (const Kind kind : kKinds) of_kind(kind).reset_peak();
}

LiveUsage DeviceAllocator::take_usage() {
  LiveUsage total;
  for (const Kind kind : kKinds) {
    const LiveUsage part = of_kind(kind).take_usage();
    total.live_bytes += part.live_bytes;
    total.peak_bytes += part.peak_bytes;
  }
  return total;
}

std::size_t DeviceAllocator::live_bytes() {
  std::size_t total = heap_.live_bytes();
  for (Pool& each : pools_) total += each.stats().live_bytes;
  return total;
}

std::size_t DeviceAllocator::size_of(void* block) noexcept {
  if (const std::size_t bytes = heap_.checked_size_of(block)) return bytes;
  for (Pool& each : pools_) {
    if (const std::size_t bytes = each.size_of(block)) return bytes;
  }
  return 0;
}

std::size_t DeviceAllocator::release(Kind kind) {
  free_unused_blocks();
  return of_kind(kind).release();
}

std::size_t DeviceAllocator::release() {
  free_unused_blocks();
  std::size_t released = 0;
  for (const Kind kind : kKinds) released += of_kind(kind).release();
  return released;
}

}  // namespace memstow

#include "manager/device_allocator.h"

#include <cstring>

namespace memstow {
namespace {

constexpr Kind kKinds[] = {Kind::kHeap, Kind::kNaive, Kind::kPooled, Kind::kRounded};

}  // namespace

struct DeviceAllocator::Freer {
  void operator()(void* block) const noexcept {
    if (!bypasses_cache) return static_cast<void>(device_allocator.deallocate(block));
    if (device_allocator.take_back(block))
      device_allocator.allocator(kind).deallocate_directly(block);
  }

  DeviceAllocator& device_allocator;
  Kind kind;
  bool bypasses_cache = false;
};

DeviceAllocator::DeviceAllocator(Device& device)
    : device_(device),
      heap_(device),
      pools_{Pool(device, Kind::kNaive), Pool(device, Kind::kPooled), Pool(device, Kind::kRounded)},
      stepper_(heap_),
      history_(heap_, [this] { return stats(); }),
      meter_(heap_.detours()),
      leak_watch_(heap_.detours()),
      workspaces_(*this) {
  if (Streams* const streams = device.streams()) guard_.emplace(*streams);
}

void DeviceAllocator::configure(Kind kind, const PoolSettings& settings) {
  if (kind == Kind::kHeap) return heap_.configure({settings.memory, settings.idle_time});
  pool(kind).configure(settings);
}

Allocator& DeviceAllocator::allocator(Kind kind) {
  if (kind == Kind::kHeap) return heap_;
  return pool(kind);
}

template <typename Allocate>
void* DeviceAllocator::with_room(Allocate allocate) {
  try {
    return allocate();
  } catch (const OutOfMemory&) {
    if (!make_room()) throw;
  }
  return allocate();
}

template <typename Allocate>
void* DeviceAllocator::on_stream(Stream stream, std::size_t bytes, Allocate allocate) {
  if (!guard_ || bytes == 0) return with_room(allocate);
  guard_->prepare(stream);
  collect(true);
  void* const block = with_room(allocate);
  try {
    guard_->adopt(block, bytes, stream);
  } catch (...) {
    stepper_.forget(block);
    give_back(block);
    throw;
  }
  return block;
}

// Says whether another try is worth it. A block can make room without freeing a page.
bool DeviceAllocator::make_room() {
  const bool has_freed = drop_idle_holds();
  return release() > 0 || has_freed;
}

// Frees what no one uses and yet no allocator has back. Says whether there was any.
bool DeviceAllocator::drop_idle_holds() {
  const bool has_dropped = workspaces_.drop_idle();
  if (guard_) device_.streams()->settle();
  return collect() || has_dropped;
}

bool DeviceAllocator::collect(bool may_wait) noexcept {
  bool has_freed = false;
  while (void* const block = guard_ ? guard_->take_finished(may_wait) : nullptr)
    has_freed |= give_back(block);
  return has_freed;
}

void* DeviceAllocator::allocate(Kind kind, Request request, Caller caller) {
  if (meter_.is_running()) meter_.admit(request.bytes);
  if (kind != Kind::kHeap) stepper_.note_bypass(request);
  void* const block = on_stream(caller.stream, request.bytes, [&] {
    if (kind != Kind::kHeap) return pool(kind).allocate(request);
    return stepper_.allocate(request, caller.is_delegate);
  });
  report_allocation(block, request.bytes, caller.source);
  return block;
}

bool DeviceAllocator::deallocate(void* block) noexcept {
  return !take_back(block) || give_back(block);
}

// Ends a block's life for all that watches. False if it is held back from its allocator.
bool DeviceAllocator::take_back(void* block) noexcept {
  report_free(block);
  stepper_.forget(block);
  return !guard_ || guard_->retire(block);
}

bool DeviceAllocator::give_back(void* block) noexcept {
  return heap_.deallocate(block) ||
         std::ranges::any_of(pools_, [&](Pool& each) { return each.deallocate(block); });
}

void DeviceAllocator::share(void* block, Stream stream, bool is_consumer) {
  if (guard_) guard_->share(block, stream, is_consumer);
}

void DeviceAllocator::reclaim(void* block, Stream stream) {
  if (!guard_) return;
  guard_->prepare(stream);
  guard_->reclaim(block);
}

// No step records the result, since a block that grows has no one size to plan for. To a leak
// check it is the same block.
void* DeviceAllocator::reallocate(Kind kind, void* block, Request request) {
  for (const Kind owner : kKinds) {
    const std::size_t old_bytes = allocator(owner).size_of(block);
    if (old_bytes == 0) continue;
    const LeakWatch::Ticket ticket = leak_watch_.suspend(block);
    stepper_.forget(block);
    report_free(block);
    void* result = nullptr;
    const auto report = [&](void* at, std::size_t bytes) {
      report_usage(at, bytes);
      leak_watch_.resume(ticket, at, bytes);
    };
    try {
      if (meter_.is_running()) meter_.admit(request.bytes);
      result = allocator(owner).resize(block, request.bytes);
      if (!result) {
        result = with_room([&] { return allocator(kind).allocate(request); });
        std::memcpy(result, block, std::min(old_bytes, request.bytes));
        allocator(owner).deallocate(block);
      }
    } catch (const OutOfMemory&) {
      report(block, old_bytes);
      // A block that is too large will do.
      if (request.bytes <= old_bytes) return block;
      throw;
    }
    report(result, request.bytes);
    return result;
  }
  return nullptr;
}

Memory DeviceAllocator::allocate_shared(Kind kind, Request request, Caller caller) {
  return Memory(allocate(kind, request, caller), Freer{*this, kind});
}

void DeviceAllocator::bypass_cache(const Memory& memory) {
  if (Freer* const freer = std::get_deleter<Freer>(memory)) freer->bypasses_cache = true;
}

Memory DeviceAllocator::allocate_unseen(std::size_t bytes, Stream stream) {
  return Memory(on_stream(stream, bytes, [&] { return heap_.allocate(bytes); }),
                Freer{*this, Kind::kHeap});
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
    const AllocatorStats part = allocator(kind).stats();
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
  for (const Kind kind : kKinds) allocator(kind).reset_peak();
}

LiveUsage DeviceAllocator::take_usage() {
  LiveUsage total;
  for (const Kind kind : kKinds) {
    const LiveUsage part = allocator(kind).take_usage();
    total.live_bytes += part.live_bytes;
    total.peak_bytes += part.peak_bytes;
  }
  return total;
}

std::size_t DeviceAllocator::size_of(void* block) noexcept {
  for (const Kind kind : kKinds) {
    if (const std::size_t bytes = allocator(kind).size_of(block)) return bytes;
  }
  return 0;
}

std::size_t DeviceAllocator::release(Kind kind) {
  drop_idle_holds();
  return allocator(kind).release();
}

std::size_t DeviceAllocator::release() {
  drop_idle_holds();
  std::size_t released = 0;
  for (const Kind kind : kKinds) released += allocator(kind).release();
  return released;
}

}  // namespace memstow

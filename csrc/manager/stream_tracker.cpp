#include "manager/stream_tracker.h"

#include <algorithm>
#include <atomic>
#include <limits>

namespace memstow {
namespace {

// How many held blocks one poll checks. They mostly finish in order, so the oldest few are enough.
constexpr std::size_t kHeldPolled = 8;

// Gives the default stream's two handles one value.
Stream normalized(Stream stream) { return stream == 0 ? kDefaultStream : stream; }

// A handle that is valid on any thread. The per-thread stream is replaced by the default stream,
// which waits for it.
Stream for_any_thread(Stream stream) {
  return stream == kPerThreadStream ? kDefaultStream : stream;
}

// Unlike a thread's id, this is never given to a later thread.
std::uint64_t own_thread_number() {
  static std::atomic<std::uint64_t> count = 0;
  thread_local const std::uint64_t number = ++count;
  return number;
}

}  // namespace

// An event recorded on a stream. It is recycled when the last reference goes.
struct StreamTracker::Event {
  Event(Streams& owner, Stream on, std::uint64_t number)
      : streams(owner), stream(on), free_number(number), handle(owner.record(on)) {}
  Event(const Event&) = delete;
  ~Event() {
    if (handle) streams.recycle(handle);
  }

  Streams& streams;
  const Stream stream;
  const std::uint64_t free_number;
  const Streams::Event handle;  // null if it could not be recorded
  bool is_done = false;
};

std::shared_ptr<StreamTracker::Event> StreamTracker::record_event(Stream stream,
                                                                  std::uint64_t free_number) {
  return std::make_shared<Event>(streams_, for_any_thread(stream), free_number);
}

bool StreamTracker::is_complete(Event& event) noexcept {
  const bool is_synchronized = event.free_number <= streams_.synchronized_frees();
  const bool is_on_this_device = !event.handle || streams_.is_own(event.handle);
  return event.is_done = event.is_done || (is_synchronized && is_on_this_device) ||
                         (event.handle && streams_.is_complete(event.handle));
}

// Makes later work on a stream wait for an event. If that fails, it synchronizes the device.
void StreamTracker::make_wait(Stream later, Event* earlier) {
  if (earlier->stream == later || is_complete(*earlier)) return;
  if (!earlier->handle || !streams_.wait(later, earlier->handle)) synchronize();
}

// Waits for the whole device. Counting a free first keeps the wait from being skipped.
void StreamTracker::synchronize() {
  streams_.count_free();
  if (!streams_.synchronize_if_needed())
    throw DeviceFailure("the GPU cannot be waited for; has a kernel failed?");
}

Lane StreamTracker::prepare(Stream stream) {
  stream = normalized(stream);
  streams_.require_usable(stream);
  const std::pair key(stream, stream == kPerThreadStream ? own_thread_number() : 0);
  const std::lock_guard lock(mutex_);
  if (const auto known = lanes_.find(key); known != lanes_.end()) return known->second;
  if (lanes_.size() == std::numeric_limits<Lane>::max())
    throw DeviceFailure(
        "65,535 streams have allocated on this GPU, which is the most. Reuse streams");
  return lanes_[key] = static_cast<Lane>(kFirstLane + lanes_.size());
}

void StreamTracker::on_allocate(void* block, std::size_t bytes, Stream stream) {
  Blocks made{{block, bytes, normalized(stream)}};
  const std::lock_guard lock(mutex_);
  by_address_[block] = made.begin();
  live_.splice(live_.end(), made);
}

void StreamTracker::record_stream(void* address, Stream stream, bool is_consumer) {
  stream = normalized(stream);
  const std::lock_guard lock(mutex_);
  const auto above = by_address_.upper_bound(address);
  if (above == by_address_.begin()) return;
  Block& shared = *std::prev(above)->second;
  const std::size_t offset =
      reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(shared.data);
  if (offset >= shared.bytes || (stream == shared.stream && stream != kPerThreadStream)) return;
  if (is_consumer) make_wait(stream, record_event(shared.stream, UINT64_MAX).get());
  if (is_consumer && for_any_thread(stream) != kDefaultStream) {
    shared.has_consumer = true;
  } else if (std::ranges::count(shared.other_streams, stream) == 0) {
    shared.other_streams.push_back(stream);
  }
}

void StreamTracker::wait_for_other_streams(void* block) {
  const std::lock_guard lock(mutex_);
  const auto found = by_address_.find(block);
  if (found == by_address_.end()) return;
  Block& lent = *found->second;
  for (const Stream other : lent.other_streams)
    make_wait(lent.stream, record_event(other, UINT64_MAX).get());
  if (lent.has_consumer) synchronize();
  lent.has_consumer = false;
  lent.other_streams.clear();
}

bool StreamTracker::on_free(void* block) noexcept {
  const std::lock_guard lock(mutex_);
  const auto entry = by_address_.extract(block);
  if (!entry) return true;
  Block& freed = *entry.mapped();
  freed.free_number = streams_.count_free();
  if (freed.other_streams.empty() && !freed.has_consumer) {
    live_.erase(entry.mapped());
    return true;
  }
  try {
    for (const Stream user : freed.other_streams)
      freed.awaited.push_back(record_event(user, freed.free_number));
  } catch (const std::bad_alloc&) {
    freed.awaited.clear();
  }
  held_.splice(held_.end(), live_, entry.mapped());
  return false;
}

void* StreamTracker::take_finished(bool may_wait) noexcept {
  const std::lock_guard lock(mutex_);
  const auto is_done = [&](const std::shared_ptr<Event>& each) { return is_complete(*each); };
  auto held = held_.begin();
  for (std::size_t polled = 0; held != held_.end() && polled < kHeldPolled; ++held, ++polled) {
    const bool needs_synchronize = held->has_consumer || held->awaited.empty();
    if (needs_synchronize && may_wait && held->free_number > streams_.synchronized_frees())
      streams_.synchronize_if_needed();
    const bool is_synchronized = held->free_number <= streams_.synchronized_frees();
    if ((is_synchronized || !needs_synchronize) && std::ranges::all_of(held->awaited, is_done)) {
      void* const data = held->data;
      held_.erase(held);
      return data;
    }
  }
  // Move the polled blocks to the back, so that a slow stream's blocks do not hide later ones.
  held_.splice(held_.end(), held_, held_.begin(), held);
  return nullptr;
}

}  // namespace memstow

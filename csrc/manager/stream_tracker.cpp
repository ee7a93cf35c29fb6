#include "manager/stream_tracker.h"

#include <algorithm>

namespace memstow {
namespace {

// How many held blocks one poll checks. They mostly finish in order, so the oldest few are enough.
constexpr std::size_t kHeldPolled = 8;
constexpr std::size_t kMinRangesToPrune = 1024;

// Gives the default stream's two handles one value.
Stream normalized(Stream stream) { return stream == 0 ? kDefaultStream : stream; }

// A handle that is valid on any thread. The per-thread stream is replaced by the default stream,
// which waits for it.
Stream for_any_thread(Stream stream) {
  return stream == kPerThreadStream ? kDefaultStream : stream;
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

void StreamTracker::prepare(Stream stream) { streams_.require_usable(normalized(stream)); }

void StreamTracker::on_allocate(void* block, std::size_t bytes, Stream stream) {
  stream = normalized(stream);
  const std::lock_guard lock(mutex_);
  if (!has_several_streams_ && (stream != sole_stream_ || stream == kPerThreadStream)) {
    // A second stream has appeared. Earlier frees recorded no events, and the first stream may be
    // gone by now, so wait for the whole device.
    if (sole_stream_ != 0) synchronize();
    has_several_streams_ = sole_stream_ != 0 || stream == kPerThreadStream;
    sole_stream_ = stream;
  }
  Blocks made{{block, bytes, stream}};
  by_address_[block] = made.begin();
  try {
    const auto first = reinterpret_cast<std::uintptr_t>(block);
    wait_for_freed_ranges(first, first + bytes, stream);
  } catch (...) {
    by_address_.erase(block);
    throw;
  }
  live_.splice(live_.end(), made);
}

// Makes `stream` wait for the freed ranges within [first, end), and removes them. The event that
// the stream records when it frees these bytes will cover the earlier work too.
void StreamTracker::wait_for_freed_ranges(std::uintptr_t first, std::uintptr_t end, Stream stream) {
  auto begin = freed_ranges_.upper_bound(first);
  if (begin != freed_ranges_.begin() && std::prev(begin)->second.end > first) --begin;
  auto stop = begin;
  for (; stop != freed_ranges_.end() && stop->first < end; ++stop)
    make_wait(stream, stop->second.event.get());
  if (begin == stop) return;
  if (const FreedRange& last = std::prev(stop)->second; last.end > end) {
    stop = freed_ranges_.emplace_hint(stop, end, last);
  }
  if (begin->first < first) (begin++)->second.end = first;
  freed_ranges_.erase(begin, stop);
}

// Drops the freed ranges whose events are complete, each time that their number has doubled.
void StreamTracker::prune_freed_ranges() noexcept {
  if (freed_ranges_.size() < std::max(prune_at_, kMinRangesToPrune)) return;
  std::erase_if(freed_ranges_, [&](const auto& entry) { return is_complete(*entry.second.event); });
  prune_at_ = 2 * freed_ranges_.size();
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
  try {
    if (freed.other_streams.empty() && !freed.has_consumer) {
      if (has_several_streams_) {
        prune_freed_ranges();
        const auto first = reinterpret_cast<std::uintptr_t>(block);
        freed_ranges_[first] = {first + freed.bytes, record_event(freed.stream, freed.free_number)};
      }
      live_.erase(entry.mapped());
      return true;
    }
    freed.other_streams.push_back(freed.stream);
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

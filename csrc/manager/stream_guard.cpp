#include "manager/stream_guard.h"

#include <algorithm>

namespace memstow {
namespace {

// Held blocks mostly finish in order, so a look at the oldest few finds what there is.
constexpr std::size_t kHeldPolled = 8;
constexpr std::size_t kLeastPrunedMarks = 1024;

Stream named(Stream stream) { return stream == 0 ? kDefaultStream : stream; }

// Another thread may be asking, for which the handle would mean another stream.
Stream covering(Stream stream) { return stream == kPerThreadStream ? kDefaultStream : stream; }

}  // namespace

struct StreamGuard::Mark {
  Mark(Streams& owner, Stream on, std::uint64_t number)
      : streams(owner), stream(on), free_number(number), event(owner.record(on)) {}
  Mark(const Mark&) = delete;
  ~Mark() {
    if (event) streams.recycle(event);
  }

  Streams& streams;
  const Stream stream;
  const std::uint64_t free_number;
  const Streams::Event event;  // null if it could not be recorded
  bool is_passed = false;
};

std::shared_ptr<StreamGuard::Mark> StreamGuard::mark(Stream stream, std::uint64_t free_number) {
  return std::make_shared<Mark>(streams_, covering(stream), free_number);
}

bool StreamGuard::has_passed(Mark& mark) noexcept {
  const bool is_settled = mark.free_number <= streams_.settled_frees();
  const bool can_settle = !mark.event || streams_.is_own(mark.event);
  return mark.is_passed = mark.is_passed || (is_settled && can_settle) ||
                          (mark.event && streams_.has_passed(mark.event));
}

void StreamGuard::order(Stream later, Mark* earlier) {
  if (earlier->stream == later || has_passed(*earlier)) return;
  if (!earlier->event || !streams_.wait(later, earlier->event)) settle();
}

void StreamGuard::settle() {
  streams_.count_free();
  if (!streams_.settle()) throw DeviceFailure("the GPU cannot be waited for; has a kernel failed?");
}

void StreamGuard::prepare(Stream stream) { streams_.require_usable(named(stream)); }

void StreamGuard::adopt(void* block, std::size_t bytes, Stream stream) {
  stream = named(stream);
  const std::lock_guard lock(mutex_);
  if (!has_several_streams_ && (stream != sole_stream_ || stream == kPerThreadStream)) {
    // What was freed so far left no mark. Its stream may be gone by now, so all work is awaited.
    if (sole_stream_ != 0) settle();
    has_several_streams_ = sole_stream_ != 0 || stream == kPerThreadStream;
    sole_stream_ = stream;
  }
  Blocks made{{block, bytes, stream}};
  by_address_[block] = made.begin();
  try {
    const auto first = reinterpret_cast<std::uintptr_t>(block);
    clear_marks(first, first + bytes, stream);
  } catch (...) {
    by_address_.erase(block);
    throw;
  }
  live_.splice(live_.end(), made);
}

// Once the stream has waited for them, the mark that it leaves in turn will cover them too.
void StreamGuard::clear_marks(std::uintptr_t first, std::uintptr_t end, Stream stream) {
  auto begin = marks_.upper_bound(first);
  if (begin != marks_.begin() && std::prev(begin)->second.end > first) --begin;
  auto stop = begin;
  for (; stop != marks_.end() && stop->first < end; ++stop) order(stream, stop->second.mark.get());
  if (begin == stop) return;
  if (const Marked& last = std::prev(stop)->second; last.end > end) {
    stop = marks_.emplace_hint(stop, end, last);
  }
  if (begin->first < first) (begin++)->second.end = first;
  marks_.erase(begin, stop);
}

void StreamGuard::prune_marks() noexcept {
  if (marks_.size() < std::max(prune_at_, kLeastPrunedMarks)) return;
  std::erase_if(marks_, [&](const auto& entry) { return has_passed(*entry.second.mark); });
  prune_at_ = 2 * marks_.size();
}

void StreamGuard::share(void* address, Stream stream, bool is_consumer) {
  stream = named(stream);
  const std::lock_guard lock(mutex_);
  const auto above = by_address_.upper_bound(address);
  if (above == by_address_.begin()) return;
  Block& shared = *std::prev(above)->second;
  const std::size_t offset =
      reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(shared.data);
  if (offset >= shared.bytes || (stream == shared.stream && stream != kPerThreadStream)) return;
  if (is_consumer) order(stream, mark(shared.stream, UINT64_MAX).get());
  if (is_consumer && covering(stream) != kDefaultStream) {
    shared.has_consumer = true;
  } else if (std::ranges::count(shared.sharers, stream) == 0) {
    shared.sharers.push_back(stream);
  }
}

void StreamGuard::reclaim(void* block) {
  const std::lock_guard lock(mutex_);
  const auto found = by_address_.find(block);
  if (found == by_address_.end()) return;
  Block& lent = *found->second;
  for (const Stream sharer : lent.sharers) order(lent.stream, mark(sharer, UINT64_MAX).get());
  if (lent.has_consumer) settle();
  lent.has_consumer = false;
  lent.sharers.clear();
}

bool StreamGuard::retire(void* block) noexcept {
  const std::lock_guard lock(mutex_);
  const auto entry = by_address_.extract(block);
  if (!entry) return true;
  Block& freed = *entry.mapped();
  freed.free_number = streams_.count_free();
  try {
    if (freed.sharers.empty() && !freed.has_consumer) {
      if (has_several_streams_) {
        prune_marks();
        const auto first = reinterpret_cast<std::uintptr_t>(block);
        marks_[first] = {first + freed.bytes, mark(freed.stream, freed.free_number)};
      }
      live_.erase(entry.mapped());
      return true;
    }
    freed.sharers.push_back(freed.stream);
    for (const Stream user : freed.sharers) freed.awaited.push_back(mark(user, freed.free_number));
  } catch (const std::bad_alloc&) {
    freed.awaited.clear();
  }
  held_.splice(held_.end(), live_, entry.mapped());
  return false;
}

void* StreamGuard::take_finished(bool may_wait) noexcept {
  const std::lock_guard lock(mutex_);
  const auto is_passed = [&](const std::shared_ptr<Mark>& each) { return has_passed(*each); };
  auto held = held_.begin();
  for (std::size_t polled = 0; held != held_.end() && polled < kHeldPolled; ++held, ++polled) {
    const bool is_blind = held->has_consumer || held->awaited.empty();
    if (is_blind && may_wait && held->free_number > streams_.settled_frees()) streams_.settle();
    const bool is_settled = held->free_number <= streams_.settled_frees();
    if ((is_settled || !is_blind) && std::ranges::all_of(held->awaited, is_passed)) {
      void* const data = held->data;
      held_.erase(held);
      return data;
    }
  }
  // Or a slow stream's blocks would hide all later ones.
  held_.splice(held_.end(), held_, held_.begin(), held);
  return nullptr;
}

}  // namespace memstow

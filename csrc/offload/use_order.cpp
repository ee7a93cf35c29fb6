#include "offload/use_order.h"

#include <algorithm>

namespace memstow::offload {
namespace {

constexpr std::size_t kMostEntries = 1 << 18;
// A use agrees with the forecast if it is this near to the cursor.
constexpr std::uint64_t kNearEntries = 32, kNearOps = 64;
constexpr int kMostMisses = 2;
// A new cursor is sought among this many earlier uses, by comparing this many uses before each.
constexpr std::size_t kMostCandidates = 16;
constexpr std::uint64_t kContextEntries = 24;

}  // namespace

void UseOrder::add(Uses& uses) {
  uses.serial = ++last_serial_;
  uses.born = uses.last = now_;
  by_birth_.push_back(&uses);
}

void UseOrder::remove(Uses& uses) {
  by_birth_.remove(&uses);
  for (const std::uint64_t place : uses.places) log_[place - first_place_].uses = nullptr;
  uses.places.clear();
}

void UseOrder::note_use(Uses& uses) {
  const bool was_idle = age(uses) > kRecentOps;
  if (!was_idle) uses.longest_gap = std::max(uses.longest_gap, age(uses));
  uses.last = now_;
  if (!was_idle) return;
  if (!uses.places.empty()) {
    misses_ = follow_cursor(uses) ? 0 : misses_ + 1;
    if (misses_ >= kMostMisses || !cursor_) find_cursor(uses);
  } else if (cursor_ && existed_at_cursor(uses) && ++misses_ >= kMostMisses) {
    // If the cursor were right, it would have been used after that too.
    cursor_.reset();
  }
  log_.push_back({nullptr, now_});
  uses.places.push_back(end_place() - 1);
  log_.back().uses = &uses;
  if (log_.size() <= kMostEntries) return;
  if (Uses* const oldest = log_.front().uses) oldest->places.erase(oldest->places.begin());
  log_.pop_front();
  if (cursor_ == first_place_++) cursor_.reset();
}

std::optional<std::uint64_t> UseOrder::next_place(const Uses& uses) const {
  if (!cursor_ || !existed_at_cursor(uses)) return std::nullopt;
  const auto next = std::upper_bound(uses.places.begin(), uses.places.end(), *cursor_);
  if (next == uses.places.end()) return std::nullopt;
  return *next;
}

std::uint64_t UseOrder::distance(const Uses& uses) const {
  const std::optional<std::uint64_t> place = next_place(uses);
  if (place) return at(*place).time - at(*cursor_).time;
  return now_ - std::max(uses.last, uses.expected_at);
}

bool UseOrder::follow_cursor(const Uses& uses) {
  if (!cursor_) return false;
  const auto next = std::upper_bound(uses.places.begin(), uses.places.end(), *cursor_);
  if (next != uses.places.end() &&
      (*next - *cursor_ <= kNearEntries || at(*next).time - at(*cursor_).time <= kNearOps)) {
    cursor_ = *next;
    return true;
  }
  // Neighbouring uses may change places.
  return next != uses.places.begin() && at(*cursor_).time - at(*(next - 1)).time <= kRecentOps;
}

// Moves the cursor to the earlier use whose past looks most like the present's.
void UseOrder::find_cursor(const Uses& uses) {
  cursor_.reset();
  misses_ = 0;
  int best = 0;
  const std::size_t count = std::min(uses.places.size(), kMostCandidates);
  for (auto place = uses.places.rbegin(); place != uses.places.rbegin() + long(count); ++place) {
    if (const int score = likeness(*place); score > best) best = score, cursor_ = *place;
  }
}

// How many more of the latest uses also came before this place, about as long before, than did not.
int UseOrder::likeness(std::uint64_t place) const {
  int score = 0;
  const std::uint64_t first =
      std::max(place + 1, end_place() - std::min(end_place(), kContextEntries));
  for (std::uint64_t recent = first; recent < end_place(); ++recent) {
    const Uses* const uses = at(recent).uses;
    if (!uses) continue;
    if (uses->places.front() == recent) continue;
    const auto later = std::lower_bound(uses->places.begin(), uses->places.end(), place);
    if (later == uses->places.begin()) {
      --score;
      continue;
    }
    const std::uint64_t then = at(place).time - at(*(later - 1)).time;
    score += then <= 2 * (now_ - at(recent).time) + kRecentOps ? 1 : -1;
  }
  return score;
}

// Whether the things without a past are being fetched in the order of their birth.
bool UseOrder::note_direction(const Uses& fetched) {
  const bool is_later = fetched.serial > last_fetched_serial_;
  forwardness_ = std::clamp(forwardness_ + (is_later ? 1 : -1), -3, 2);
  last_fetched_serial_ = fetched.serial;
  return forwardness_ >= 0;
}

}  // namespace memstow::offload

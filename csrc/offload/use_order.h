#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "util/linked_list.h"

// Forecasts when each thing will be used next. It knows nothing of devices or files. The
// recorder compiles it too, as C++17.
//
// Programs repeat themselves, so a log of past uses has a cursor that stands one period back. What
// follows the cursor in the log is what will follow now. That keeps a fixed set resident where
// "least recently used" would miss every time.
//
// What is younger than one period, such as an activation or a gradient, has no such past. It is
// taken to be needed as far ahead as it was last used behind, and in or against the order of birth.
namespace memstow::offload {

struct Uses {
  // Its neighbours in the order of birth.
  Uses* previous = nullptr;
  Uses* next = nullptr;
  std::uint64_t serial = 0;
  // Times, in ops.
  std::uint64_t born = 0, last = 0;
  // The longest that it has waited between two uses that count as one.
  std::uint64_t longest_gap = 0;
  // When it was last taken to be next, for one that has no past.
  std::uint64_t expected_at = 0;
  // Its places in the log, ascending.
  std::vector<std::uint64_t> places;
};

// Not thread-safe.
class UseOrder {
 public:
  // Something is still at work for this many ops after its last use.
  static constexpr std::uint64_t kRecentOps = 8;

  void begin_op() { ++now_; }
  std::uint64_t now() const { return now_; }
  void add(Uses& uses);
  void remove(Uses& uses);
  void note_use(Uses& uses);

  std::uint64_t age(const Uses& uses) const { return now_ - uses.last; }
  // Whether the log can tell its next use.
  bool is_periodic(const Uses& uses) const { return next_place(uses).has_value(); }
  // Whether its latest run of uses is likely to be over.
  bool is_idle(const Uses& uses) const {
    return age(uses) > kRecentOps || (age(uses) > uses.longest_gap && is_periodic(uses));
  }
  // The ops until its next use.
  std::uint64_t distance(const Uses& uses) const;

  // These call visit(uses, distance) in the expected order, until that returns false.
  template <typename Visit>
  void for_each_upcoming(Visit visit) const {
    if (!cursor_) return;
    const std::uint64_t end = std::min(end_place(), *cursor_ + kMostSteps);
    for (std::uint64_t place = *cursor_ + 1; place < end; ++place) {
      const Entry& entry = at(place);
      if (entry.time - at(*cursor_).time > kMostOpsAhead) return;
      if (!entry.uses || !existed_at_cursor(*entry.uses)) continue;
      if (!visit(*entry.uses, entry.time - at(*cursor_).time)) return;
    }
  }
  // This one is for what has no past. Call it for each such thing that had to be fetched.
  template <typename Visit>
  void for_each_neighbour(const Uses& fetched, Visit visit) {
    const bool is_forward = note_direction(fetched);
    Uses* each = is_forward ? fetched.next : fetched.previous;
    for (std::uint64_t step = 0; each && step < kMostSteps; ++step) {
      if (!is_periodic(*each) && !visit(*each, kRecentOps)) return;
      each = is_forward ? each->next : each->previous;
    }
  }

 private:
  static constexpr std::uint64_t kMostSteps = 256, kMostOpsAhead = 256;

  struct Entry {
    // Null once it has been removed.
    Uses* uses;
    std::uint64_t time;
  };

  const Entry& at(std::uint64_t place) const { return log_[place - first_place_]; }
  std::uint64_t end_place() const { return first_place_ + log_.size(); }
  bool existed_at_cursor(const Uses& uses) const { return uses.born <= at(*cursor_).time; }
  std::optional<std::uint64_t> next_place(const Uses& uses) const;
  bool follow_cursor(const Uses& uses);
  void find_cursor(const Uses& uses);
  int likeness(std::uint64_t place) const;
  bool note_direction(const Uses& fetched);

  std::uint64_t now_ = 0, last_serial_ = 0;
  LinkedList<Uses> by_birth_;
  std::deque<Entry> log_;
  std::uint64_t first_place_ = 0;
  std::optional<std::uint64_t> cursor_;
  int misses_ = 0;
  std::uint64_t last_fetched_serial_ = 0;
  int forwardness_ = 0;
};

}  // namespace memstow::offload

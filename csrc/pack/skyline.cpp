#include "pack/skyline.h"

#include <algorithm>
#include <utility>

namespace memstow::pack {

Skyline::Skyline(const Problem& problem)
    : problem_(problem),
      section_count_(static_cast<int>(problem.loads.size())),
      tree_(problem.items),
      heights_(problem.loads.size() + 1),
      end_of_(heights_.size()),
      first_of_(heights_.size()) {}

bool Skyline::place(const std::vector<int>& order, Deadline& deadline, bool may_give_up,
                    std::vector<Height>& offsets) {
  tree_.reset(order);
  std::ranges::fill(end_of_, kNoSegment);
  pending_.clear();
  set_segment(0, section_count_, 0);
  for (std::size_t left = order.size(), steps = 1; left > 0; ++steps) {
    if (steps % 8192 == 0 && deadline.passed() && may_give_up) return false;
    const int first = pending_.back(), end = end_of_[first];
    pending_.pop_back();
    if (end == kNoSegment) continue;
    const Height floor = heights_[first], wall = std::min(left_of(first), right_of(end));
    if (wall < floor) continue;

    const int rank = tree_.take_best_inside(first, end);
    if (rank == SpanTree::kNone) {
      raise(first, end, wall);
      continue;
    }
    const Item& item = problem_.items[order[rank]];
    offsets[order[rank]] = floor;
    --left;
    if (first < item.first) set_segment(first, item.first, floor);
    if (item.end < end) set_segment(item.end, end, floor);
    raise(item.first, item.end, floor + item.size);
  }
  return true;
}

void Skyline::set_segment(int first, int end, Height height) {
  heights_[first] = height;
  end_of_[first] = end;
  first_of_[end] = first;
  pending_.push_back(first);
}

// Sets a segment's height, and merges it with level neighbours. Lower neighbours are queued, as
// they may have become valleys.
void Skyline::raise(int first, int end, Height height) {
  if (left_of(first) == height) {
    end_of_[first] = kNoSegment;
    first = first_of_[first];
  }
  if (right_of(end) == height) end = std::exchange(end_of_[end], kNoSegment);
  set_segment(first, end, height);
  if (left_of(first) < height) pending_.push_back(first_of_[first]);
  if (right_of(end) < height) pending_.push_back(end);
}

}  // namespace memstow::pack

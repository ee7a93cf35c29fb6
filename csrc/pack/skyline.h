#pragma once

#include "pack/span_tree.h"
#include "util/deadline.h"

namespace memstow::pack {

// A greedy packer. The skyline is the top of what is placed so far, and a valley is a level run of
// sections between higher ones. It takes any valley and puts there the best-ranked item that lies
// wholly inside. If none does, it raises the valley to its lower neighbour.
class Skyline {
 public:
  explicit Skyline(const Problem& problem);

  // Fills in every offset, or returns false if `may_give_up` and the deadline passes first.
  bool place(const std::vector<int>& order, Deadline& deadline, bool may_give_up,
             std::vector<Height>& offsets);

 private:
  static constexpr Height kWall = UINT64_MAX;
  static constexpr int kNoSegment = -1;

  Height left_of(int first) const { return first > 0 ? heights_[first_of_[first]] : kWall; }
  Height right_of(int end) const { return end < section_count_ ? heights_[end] : kWall; }
  void set_segment(int first, int end, Height height);
  void raise(int first, int end, Height height);

  const Problem& problem_;
  const int section_count_;
  SpanTree tree_;
  // Segments, indexed by their two ends.
  std::vector<Height> heights_;
  std::vector<int> end_of_, first_of_;
  std::vector<int> pending_;  // starts of segments that may be valleys
};

}  // namespace memstow::pack

#pragma once

#include "pack/problem.h"
#include "util/deadline.h"

namespace memstow::pack {

// A depth-first search that decides whether the items fit in a given capacity.
//
// Items are placed bottom up. An unplaced item's *floor* is the highest top among the placed items
// that it meets in time. The search either puts an item on its floor, or *bars* it from there, and
// then it must come to rest on an item that is not yet placed.
class ExactSearch {
 public:
  enum class Outcome { kFits, kImpossible, kGaveUp };

  // Whether the problem is small enough for this search to be useful.
  static bool suits(const Problem& problem);

  ExactSearch(const Problem& problem, Deadline& deadline);

  // `weights` has one entry for each section. Each dead end adds to the weight of the section at
  // fault, and heavier sections are dealt with first.
  Outcome run(Height capacity, std::int64_t allowed_failures, std::vector<double>& weights,
              Random& random);

  // After kFits.
  const std::vector<Height>& offsets() const { return offsets_; }
  // The work done so far, in units of roughly a nanosecond. It is the same on every run.
  std::uint64_t work() const { return work_; }

 private:
  static constexpr Height kNowhere = UINT64_MAX;

  // Unplaced items, by first section, that cover sections [first, end) without a break.
  struct Part {
    std::span<const int> items;
    int first, end;
  };

  bool solve(std::span<const int> unplaced, Height capacity);
  bool solve_part(const Part& part, Height capacity);
  bool branch(const Part& part, Height capacity);
  bool find_min_offsets(const Part& part);
  bool fits_above_min_offsets(const Part& part, Height capacity);
  int choose_item(const Part& part, Height capacity);
  int choose_in_valley(const Part& part, int section) const;
  void place(int item);
  void bar(int item);
  void compact();

  bool is_barred(int item) const { return barred_from_[item] == floors_[item]; }
  bool is_placed(int item) const { return offsets_[item] != kNowhere; }
  bool same_span(int a, int b) const {
    return items_[a].first == items_[b].first && items_[a].end == items_[b].end;
  }
  bool fail(int section);
  void assign(Height& place, Height value);
  void undo_to(std::size_t trail_size);

  const Problem& problem_;
  const std::vector<Item>& items_;
  Deadline& deadline_;
  std::vector<std::vector<int>> neighbours_;

  std::vector<Height> offsets_, floors_, barred_from_;
  std::vector<std::pair<Height*, Height>> trail_;
  std::vector<double> priorities_;
  std::vector<double>* weights_ = nullptr;
  std::int64_t failures_left_ = 0;
  std::uint64_t work_ = 0, next_clock_check_ = 0;

  // Scratch of the current node.
  std::vector<std::pair<Height, int>> min_offsets_;  // the lowest offset that each item could have
  std::vector<Height> bases_;
  std::vector<Height> totals_, levels_;  // for each section: unplaced size, and lowest release
  std::vector<int> run_ends_, candidate_counts_, candidates_;
  Height lowest_floor_ = 0;
};

}  // namespace memstow::pack

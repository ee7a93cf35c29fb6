#include "pack/exact_search.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace memstow::pack {
namespace {

constexpr std::size_t kMaxItems = 2500;
constexpr double kEdgeBonus = 1.5;

}  // namespace

bool ExactSearch::suits(const Problem& problem) { return problem.items.size() <= kMaxItems; }

ExactSearch::ExactSearch(const Problem& problem, Deadline& deadline)
    : problem_(problem),
      items_(problem.items),
      deadline_(deadline),
      neighbours_(items_.size()),
      offsets_(items_.size(), kNowhere),
      floors_(items_.size()),
      barred_from_(items_.size(), kNowhere),
      priorities_(items_.size()),
      bases_(items_.size()),
      totals_(problem.loads.size()),
      levels_(problem.loads.size()),
      run_ends_(problem.loads.size()),
      candidate_counts_(problem.loads.size() + 1) {
  for (int a = 0; a < std::ssize(items_); ++a) {
    for (int b = a + 1; b < std::ssize(items_) && items_[b].first < items_[a].end; ++b) {
      neighbours_[a].push_back(b);
      neighbours_[b].push_back(a);
    }
  }
}

ExactSearch::Outcome ExactSearch::run(Height capacity, std::int64_t allowed_failures,
                                      std::vector<double>& weights, Random& random) {
  undo_to(0);
  weights_ = &weights;
  failures_left_ = allowed_failures;
  const double load_weight = random.uniform() < 0.5 ? 20 : 0;
  for (std::size_t i = 0; i < items_.size(); ++i) {
    priorities_[i] = std::log(items_[i].lifetime) + 0.3 * random.uniform() +
                     load_weight * static_cast<double>(problem_.highest_loads[i]) /
                         static_cast<double>(problem_.lower_bound);
  }
  std::vector<int> all(items_.size());
  std::iota(all.begin(), all.end(), 0);
  if (!solve(all, capacity)) return failures_left_ > 0 ? Outcome::kImpossible : Outcome::kGaveUp;
  compact();
  return Outcome::kFits;
}

// Places the unplaced items. It splits them into parts that share no section, and solves each
// alone.
bool ExactSearch::solve(std::span<const int> unplaced, Height capacity) {
  std::vector<std::pair<double, Part>> parts;
  for (std::size_t begin = 0, next = 0; begin < unplaced.size(); begin = next) {
    const int first = items_[unplaced[begin]].first;
    int end = first + 1;
    for (; next < unplaced.size() && items_[unplaced[next]].first < end; ++next) {
      end = std::max(end, items_[unplaced[next]].end);
    }
    const Part part{unplaced.subspan(begin, next - begin), first, end};
    if (part.items.size() == unplaced.size()) return solve_part(part, capacity);
    parts.emplace_back(*std::max_element(weights_->begin() + first, weights_->begin() + end), part);
  }
  std::ranges::stable_sort(parts, std::greater{}, &std::pair<double, Part>::first);
  return std::ranges::all_of(parts,
                             [&](auto& entry) { return solve_part(entry.second, capacity); });
}

// Places one part. Items that span all of it go to the top first, which loses no solution.
bool ExactSearch::solve_part(const Part& part, Height capacity) {
  const Height full_capacity = capacity;
  for (const int item : part.items) {
    if (items_[item].first > part.first) break;
    if (items_[item].end < part.end) continue;
    if (floors_[item] + items_[item].size > capacity) return fail(part.first);
    capacity -= items_[item].size;
    assign(offsets_[item], capacity);
  }
  if (capacity == full_capacity) return branch(part, capacity);
  std::vector<int> rest(part.items.begin(), part.items.end());
  std::erase_if(rest, [&](int item) { return is_placed(item); });
  return solve(rest, capacity);
}

// Tries an item on its floor. If that fails, it bars the item from there and tries another.
bool ExactSearch::branch(const Part& part, Height capacity) {
  std::vector<int> rest(part.items.size() - 1);
  while (failures_left_ > 0 && find_min_offsets(part) && fits_above_min_offsets(part, capacity)) {
    const int item = choose_item(part, capacity);
    const std::size_t trail_size = trail_.size();
    place(item);
    std::ranges::remove_copy(part.items, rest.begin(), item);
    if (solve(rest, capacity)) return true;
    undo_to(trail_size);
    bar(item);
  }
  return false;
}

// Computes the lowest offset that each item could still have. Returns false at a dead end.
bool ExactSearch::find_min_offsets(const Part& part) {
  work_ += 200 + 40 * part.items.size();
  if (work_ >= next_clock_check_) {
    next_clock_check_ = work_ + 1'000'000;
    if (deadline_.passed()) failures_left_ = 0;
  }
  lowest_floor_ = kNowhere;
  for (const int item : part.items) {
    if (!is_barred(item)) lowest_floor_ = std::min(lowest_floor_, floors_[item]);
  }
  if (lowest_floor_ == kNowhere) return fail(part.first);
  for (const int item : part.items) {
    bases_[item] = is_barred(item) ? std::max(floors_[item], lowest_floor_) + 1 : floors_[item];
  }

  min_offsets_.clear();
  for (const int item : part.items) {
    Height min_offset = floors_[item];
    if (is_barred(item)) {
      Height least_base = kNowhere, least_top = kNowhere;
      for (const int other : neighbours_[item]) {
        if (is_placed(other)) continue;
        least_base = std::min(least_base, bases_[other]);
        least_top = std::min(least_top, bases_[other] + items_[other].size);
      }
      work_ += neighbours_[item].size();
      // If it fits below all that is to come, any solution would also hold with it on its floor.
      if (floors_[item] + items_[item].size <= least_base) return fail(items_[item].first);
      min_offset = std::max(min_offset + 1, least_top);
    }
    min_offsets_.emplace_back(min_offset, item);
  }
  return true;
}

// Checks that in each section, the items that cannot start below some height all fit above it.
bool ExactSearch::fits_above_min_offsets(const Part& part, Height capacity) {
  std::sort(min_offsets_.begin(), min_offsets_.end(), std::greater{});
  std::fill(totals_.begin() + part.first, totals_.begin() + part.end, 0);
  Height* const totals = totals_.data();
  Height* const levels = levels_.data();
  for (const auto& [min_offset, item] : min_offsets_) {
    const int first = items_[item].first, end = items_[item].end;
    if (min_offset >= capacity) return fail(first);
    const Height size = items_[item].size, room = capacity - min_offset, level = min_offset;
    // The top bit of a difference shows an overflow, in a form that vectorises.
    Height differences = 0;
    for (int s = first; s < end; ++s) {
      totals[s] += size;
      levels[s] = level;
      differences |= room - totals[s];
    }
    work_ += static_cast<std::uint64_t>(end - first);
    if (differences >> 63) {
      const auto over =
          std::find_if(totals + first, totals + end, [&](Height t) { return t > room; });
      return fail(static_cast<int>(over - totals));
    }
  }
  return true;
}

// Picks the item to branch on, from the valley section that has the fewest candidates. A candidate
// is an unbarred item whose floor equals the level all along its span.
int ExactSearch::choose_item(const Part& part, Height capacity) {
  for (int s = part.end - 1; s >= part.first; --s) {
    run_ends_[s] = s + 1 < part.end && levels_[s + 1] == levels_[s] ? run_ends_[s + 1] : s + 1;
  }
  std::fill(candidate_counts_.begin() + part.first, candidate_counts_.begin() + part.end + 1, 0);
  candidates_.clear();
  for (const int item : part.items) {
    const int first = items_[item].first, end = items_[item].end;
    if (is_barred(item) || floors_[item] != levels_[first] || end > run_ends_[first]) continue;
    candidates_.push_back(item);
    ++candidate_counts_[first];
    --candidate_counts_[end];
  }

  int best_section = -1, count = 0;
  double best_score = INFINITY;
  for (int first = part.first; first < part.end; first = run_ends_[first]) {
    const int end = run_ends_[first];
    const bool is_valley = (first == part.first || levels_[first - 1] > levels_[first]) &&
                           (end == part.end || levels_[end] > levels_[first]);
    for (int s = first; s < end; ++s) {
      count += candidate_counts_[s];
      if (!is_valley || count == 0) continue;
      const double score = (count + (levels_[s] + totals_[s] < capacity)) / (*weights_)[s];
      if (score < best_score) best_score = score, best_section = s;
    }
  }
  if (best_section >= 0) return choose_in_valley(part, best_section);

  int best = -1;
  for (const int item : part.items) {
    if (is_barred(item) || floors_[item] != lowest_floor_) continue;
    if (best < 0 || priorities_[item] > priorities_[best]) best = item;
  }
  return best;
}

// Picks a candidate that covers `section`. It favours items that reach the valley's edges, and
// still more those whose top is level with an edge.
int ExactSearch::choose_in_valley(const Part& part, int section) const {
  const int end = run_ends_[section];
  int first = section;
  while (first > part.first && run_ends_[first - 1] == end) --first;
  int best = -1;
  double best_score = -INFINITY;
  for (const int candidate : candidates_) {
    const Item& item = items_[candidate];
    if (item.first > section || item.end <= section) continue;
    const Height top = floors_[candidate] + item.size;
    int bonuses = 0;
    if (item.first == first) bonuses += 1 + (first > part.first && levels_[first - 1] == top);
    if (item.end == end) bonuses += 1 + (end < part.end && levels_[end] == top);
    const double score = priorities_[candidate] + kEdgeBonus * bonuses;
    if (score > best_score) best_score = score, best = candidate;
  }
  return best;
}

void ExactSearch::place(int item) {
  const Height offset = floors_[item], top = offset + items_[item].size;
  assign(offsets_[item], offset);
  for (const int other : neighbours_[item]) {
    if (is_placed(other) || floors_[other] >= top) continue;
    assign(floors_[other], top);
    // Swapping the two would give a placement that has already failed.
    if (barred_from_[other] == offset && same_span(item, other)) assign(barred_from_[other], top);
  }
}

// Bars an item from its floor, along with the items of the same span and size, which would fail
// there too.
void ExactSearch::bar(int item) {
  assign(barred_from_[item], floors_[item]);
  for (const int other : neighbours_[item]) {
    if (!is_placed(other) && same_span(item, other) && items_[other].size == items_[item].size) {
      assign(barred_from_[other], floors_[other]);
    }
  }
}

// Lets every item drop as far as it can, lowest first.
void ExactSearch::compact() {
  std::vector<int> order(items_.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int item) { return offsets_[item]; });
  std::ranges::fill(levels_, 0);
  for (const int item : order) {
    const auto span =
        std::span(levels_).subspan(items_[item].first, items_[item].end - items_[item].first);
    offsets_[item] = std::ranges::max(span);
    std::ranges::fill(span, offsets_[item] + items_[item].size);
  }
}

// Counts a dead end against a section, and returns false.
bool ExactSearch::fail(int section) {
  (*weights_)[section] += 1;
  --failures_left_;
  return false;
}

// Sets a value, and records the old one for undo_to().
void ExactSearch::assign(Height& place, Height value) {
  trail_.emplace_back(&place, place);
  place = value;
}

void ExactSearch::undo_to(std::size_t trail_size) {
  for (; trail_.size() > trail_size; trail_.pop_back()) *trail_.back().first = trail_.back().second;
}

}  // namespace memstow::pack

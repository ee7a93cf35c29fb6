#pragma once

#include <climits>

#include "pack/problem.h"

namespace memstow::pack {

// Finds the best-ranked remaining item that lies wholly inside a range of sections.
// A static k-d tree over (first, end): O(n) memory, and O(sqrt n) for a query at worst.
class SpanTree {
 public:
  static constexpr int kNone = INT_MAX;

  explicit SpanTree(const std::vector<Item>& items);

  // Puts every item back. `order` lists them best first.
  void reset(const std::vector<int>& order);
  // Removes the best-ranked item inside sections [first, end), and returns its rank or kNone.
  int take_best_inside(int first, int end);

 private:
  static constexpr int kLeafPoints = 16;

  struct Point {
    int first, end, rank, item;
  };
  struct Node {
    int least_first = INT_MAX, most_first = -1, least_end = INT_MAX, most_end = -1;
    int best_rank = kNone;
  };
  struct Query {
    int first, end, best_rank;
  };

  void build(int node, int begin, int end);
  void search(int node, Query& query) const;
  std::span<const Point> points_of(int leaf) const;
  int best_rank_in_leaf(int leaf) const;

  int leaf_count_;  // a power of two; node i has children 2i and 2i + 1
  std::vector<Point> points_;
  std::vector<Node> nodes_;
  std::vector<int> point_of_item_;
  std::vector<int> point_of_rank_;
};

}  // namespace memstow::pack

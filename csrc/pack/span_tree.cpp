#include "pack/span_tree.h"

#include <algorithm>
#include <bit>

namespace memstow::pack {

SpanTree::SpanTree(const std::vector<Item>& items)
    : leaf_count_(static_cast<int>(std::bit_ceil(items.size() / kLeafPoints + 1))),
      nodes_(2 * static_cast<std::size_t>(leaf_count_)),
      point_of_item_(items.size()),
      point_of_rank_(items.size()) {
  points_.reserve(items.size());
  for (int i = 0; i < std::ssize(items); ++i) {
    points_.push_back({items[i].first, items[i].end, kNone, i});
  }
  build(1, 0, leaf_count_ * kLeafPoints);
  for (int i = 0; i < std::ssize(points_); ++i) point_of_item_[points_[i].item] = i;
}

// [begin, end) is the node's share of a full tree, which may reach past the last point.
void SpanTree::build(int node, int begin, int end) {
  const int last = std::min(end, static_cast<int>(points_.size())), middle = (begin + end) / 2;
  Node& box = nodes_[node];
  for (int i = begin; i < last; ++i) {
    box.least_first = std::min(box.least_first, points_[i].first);
    box.most_first = std::max(box.most_first, points_[i].first);
    box.least_end = std::min(box.least_end, points_[i].end);
    box.most_end = std::max(box.most_end, points_[i].end);
  }
  if (node >= leaf_count_ || begin >= last) return;
  if (middle < last) {
    const bool by_first = box.most_first - box.least_first >= box.most_end - box.least_end;
    std::nth_element(points_.begin() + begin, points_.begin() + middle, points_.begin() + last,
                     [&](const Point& a, const Point& b) {
                       return by_first ? a.first < b.first : a.end < b.end;
                     });
  }
  build(2 * node, begin, middle);
  build(2 * node + 1, middle, end);
}

void SpanTree::reset(const std::vector<int>& order) {
  for (int rank = 0; rank < std::ssize(order); ++rank) {
    point_of_rank_[rank] = point_of_item_[order[rank]];
    points_[point_of_rank_[rank]].rank = rank;
  }
  for (int node = 2 * leaf_count_ - 1; node > 0; --node) {
    nodes_[node].best_rank =
        node >= leaf_count_ ? best_rank_in_leaf(node)
                            : std::min(nodes_[2 * node].best_rank, nodes_[2 * node + 1].best_rank);
  }
}

int SpanTree::take_best_inside(int first, int end) {
  Query query{first, end, kNone};
  search(1, query);
  const int rank = query.best_rank;
  if (rank == kNone) return kNone;
  points_[point_of_rank_[rank]].rank = kNone;
  int node = leaf_count_ + point_of_rank_[rank] / kLeafPoints;
  nodes_[node].best_rank = best_rank_in_leaf(node);
  for (node /= 2; node > 0 && nodes_[node].best_rank == rank; node /= 2) {
    nodes_[node].best_rank = std::min(nodes_[2 * node].best_rank, nodes_[2 * node + 1].best_rank);
  }
  return rank;
}

void SpanTree::search(int node, Query& query) const {
  const Node& box = nodes_[node];
  if (box.best_rank >= query.best_rank || box.most_first < query.first ||
      box.least_end > query.end) {
    return;
  }
  if (box.least_first >= query.first && box.most_end <= query.end) {
    query.best_rank = box.best_rank;
  } else if (node >= leaf_count_) {
    for (const Point& point : points_of(node)) {
      const bool inside = (point.first >= query.first) & (point.end <= query.end);
      query.best_rank = std::min(query.best_rank, inside ? point.rank : kNone);
    }
  } else {
    const int better = 2 * node + (nodes_[2 * node + 1].best_rank < nodes_[2 * node].best_rank);
    search(better, query);
    search(better ^ 1, query);
  }
}

std::span<const SpanTree::Point> SpanTree::points_of(int leaf) const {
  const auto at = [&](int index) {
    return points_.begin() + std::min<std::ptrdiff_t>(index * kLeafPoints, std::ssize(points_));
  };
  return {at(leaf - leaf_count_), at(leaf - leaf_count_ + 1)};
}

int SpanTree::best_rank_in_leaf(int leaf) const {
  int best = kNone;
  for (const Point& point : points_of(leaf)) best = std::min(best, point.rank);
  return best;
}

}  // namespace memstow::pack

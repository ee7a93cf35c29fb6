// Finds which ops to run before a given op, so that the fewest bytes are live while it runs.
//
// The bytes live after a set of ops are a sum of weights: each op adds what it writes, and a
// storage subtracts its size once all its readers are in the set. The set must hold each member's
// predecessors, so the best one is a minimum closure, which max flow finds.

#include <algorithm>

#include "order/moves.h"

namespace memstow::order {
namespace {

constexpr Bytes kInfinite = INT64_MAX;

// A flow network, solved with Dinic's algorithm.
class Network {
 public:
  explicit Network(std::size_t node_count)
      : source(static_cast<int>(node_count)), sink(source + 1), outgoing_(node_count + 2) {}

  void connect(int from, int to, Bytes capacity) {
    outgoing_[from].push_back(edges_.size());
    edges_.push_back({to, capacity});
    outgoing_[to].push_back(edges_.size());
    edges_.push_back({from, 0});
  }

  // Pushes a maximum flow. Returns false if the effort ran out first.
  bool saturate(Effort& effort) {
    while (find_levels()) {
      effort.spend(edges_.size());
      if (effort.is_spent()) return false;
      push_blocking_flow();
    }
    return true;
  }

  bool is_on_source_side(int node) const { return levels_[node] >= 0; }

  const int source, sink;

 private:
  struct Edge {
    int to;
    Bytes room;
  };

  bool find_levels() {
    levels_.assign(outgoing_.size(), -1);
    levels_[source] = 0;
    std::vector<int> queue{source};
    for (std::size_t i = 0; i < queue.size(); ++i) {
      for (const std::size_t edge : outgoing_[queue[i]]) {
        const auto [to, room] = edges_[edge];
        if (room == 0 || levels_[to] >= 0) continue;
        levels_[to] = levels_[queue[i]] + 1;
        queue.push_back(to);
      }
    }
    return levels_[sink] >= 0;
  }

  void push_blocking_flow() {
    std::vector<std::size_t> tried(outgoing_.size()), path;
    while (tried[source] < outgoing_[source].size()) {
      const int node = path.empty() ? source : edges_[path.back()].to;
      if (node == sink) {
        Bytes flow = kInfinite;
        for (const std::size_t edge : path) flow = std::min(flow, edges_[edge].room);
        for (const std::size_t edge : path)
          edges_[edge].room -= flow, edges_[edge ^ 1].room += flow;
        path.clear();
      } else if (tried[node] == outgoing_[node].size()) {
        ++tried[edges_[path.back() ^ 1].to];
        path.pop_back();
      } else if (const std::size_t edge = outgoing_[node][tried[node]];
                 edges_[edge].room > 0 && levels_[edges_[edge].to] == levels_[node] + 1) {
        path.push_back(edge);
      } else {
        ++tried[node];
      }
    }
  }

  std::vector<Edge> edges_;  // each beside its reverse
  std::vector<std::vector<std::size_t>> outgoing_;
  std::vector<int> levels_;
};

enum class Side { kFree, kBefore, kAfter };

// For each op, whether dependencies force it before or after the pivot. The pivot itself counts as
// after, since it has not finished while it runs.
std::vector<Side> forced_sides(const Dataflow& graph, int pivot) {
  std::vector<Side> sides(graph.ops.size(), Side::kFree);
  sides[pivot] = Side::kAfter;
  for (int op = pivot; op < std::ssize(sides); ++op) {
    if (sides[op] != Side::kAfter) continue;
    for (const int next : graph.successors[op]) sides[next] = Side::kAfter;
  }
  for (int op = pivot; op >= 0; --op) {
    if (op != pivot && sides[op] != Side::kBefore) continue;
    for (const int earlier : graph.ops[op].predecessors) sides[earlier] = Side::kBefore;
  }
  return sides;
}

}  // namespace

Order cut_at(const Dataflow& graph, const Order& order, int step, Effort& effort) {
  const int pivot = order[step], op_count = static_cast<int>(graph.ops.size());
  const std::vector<Side> sides = forced_sides(graph, pivot);
  const auto is_free = [&](int op) { return sides[op] == Side::kFree; };
  Network network(graph.ops.size() + graph.sizes.size());
  effort.spend(20 * (graph.ops.size() + graph.sizes.size()));

  for (int op = 0; op < op_count; ++op) {
    if (!is_free(op)) continue;
    network.connect(op, network.sink, graph.lasting_bytes[op]);
    for (const int earlier : graph.ops[op].predecessors) {
      if (is_free(earlier)) network.connect(op, earlier, kInfinite);
    }
  }
  for (int storage = 0; storage < std::ssize(graph.sizes); ++storage) {
    // What the pivot may write over is as good as freed, once its other readers have run.
    const bool is_overwritten =
        std::ranges::count(graph.ops[pivot].in_place, storage, &InPlace::first);
    const auto keeps_it = [&](int op) {
      return sides[op] == Side::kAfter && !(op == pivot && is_overwritten);
    };
    const std::vector<int>& readers = graph.readers[storage];
    if (graph.is_kept[storage] || std::ranges::any_of(readers, keeps_it)) continue;
    if (std::ranges::none_of(readers, is_free)) continue;
    network.connect(network.source, op_count + storage, graph.sizes[storage]);
    for (const int reader : readers) {
      if (is_free(reader)) network.connect(op_count + storage, reader, kInfinite);
    }
  }
  if (!network.saturate(effort)) return order;

  Order result = order;
  std::ranges::stable_sort(result, {}, [&](int op) {
    if (op == pivot) return 1;
    return sides[op] == Side::kBefore || (is_free(op) && network.is_on_source_side(op)) ? 0 : 2;
  });
  return result;
}

}  // namespace memstow::order

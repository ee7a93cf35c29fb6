#include <algorithm>

#include "order/moves.h"

namespace memstow::order {

Order depth_first(const Dataflow& graph) {
  Order order;
  std::vector<std::size_t> inputs_seen(graph.ops.size());
  std::vector<bool> reached(graph.ops.size());
  for (int sink = 0; sink < std::ssize(graph.ops); ++sink) {
    if (!graph.successors[sink].empty()) continue;
    for (std::vector<int> path{sink}; !path.empty();) {
      const int op = path.back();
      const std::vector<int>& inputs = graph.ops[op].predecessors;
      if (inputs_seen[op] == inputs.size()) {
        order.push_back(op);
        path.pop_back();
      } else if (const int input = inputs[inputs_seen[op]++]; !reached[input]) {
        reached[input] = true;
        path.push_back(input);
      }
    }
  }
  return order;
}

Order free_early(const Dataflow& graph, const Order& order) {
  const Bytes peak = std::ranges::max(graph.profile(order).during);
  std::vector<std::size_t> waiting_for, readers_left;
  for (const auto& op : graph.ops) waiting_for.push_back(op.predecessors.size());
  for (const auto& readers : graph.readers) readers_left.push_back(readers.size());
  std::vector<bool> done(graph.ops.size());
  std::vector<InPlace> chosen;
  const auto dies = [&](int storage) { return readers_left[storage] == 1; };

  Order result;
  Bytes live = 0;
  for (const int due : order) {
    for (std::vector<int> candidates{due}; !candidates.empty();) {
      const int op = candidates.back();
      candidates.pop_back();
      if (done[op] || waiting_for[op] > 0) continue;
      const Dataflow::Effect effect = graph.effect_of(op, dies, chosen);
      if (op != due && (effect.after > 0 || live + effect.during > peak)) continue;
      done[op] = true;
      live += effect.after;
      result.push_back(op);
      for (const int next : graph.successors[op]) {
        if (--waiting_for[next] == 0) candidates.push_back(next);
      }
      for (const int storage : graph.ops[op].reads) {
        if (--readers_left[storage] != 1) continue;
        candidates.push_back(
            *std::ranges::find_if(graph.readers[storage], [&](int r) { return !done[r]; }));
      }
    }
  }
  return result;
}

}  // namespace memstow::order

#include "order/dataflow.h"

#include <map>

namespace memstow::order {

Dataflow::Dataflow(std::vector<Op> all_ops, std::vector<Bytes> storage_sizes,
                   const std::vector<int>& kept)
    : ops(std::move(all_ops)),
      sizes(std::move(storage_sizes)),
      is_kept(sizes.size()),
      readers(sizes.size()),
      successors(ops.size()),
      written_bytes(ops.size()),
      lasting_bytes(ops.size()) {
  for (const int storage : kept) is_kept.at(storage) = true;
  for (int op = 0; op < std::ssize(ops); ++op) {
    for (const int earlier : ops[op].predecessors) successors.at(earlier).push_back(op);
    for (const int storage : ops[op].reads) readers.at(storage).push_back(op);
  }
  for (std::size_t op = 0; op < ops.size(); ++op) {
    for (const int storage : ops[op].writes) {
      written_bytes[op] += sizes.at(storage);
      if (is_kept[storage] || !readers[storage].empty()) lasting_bytes[op] += sizes[storage];
    }
  }
}

Dataflow::Profile Dataflow::profile(const Order& order) const {
  Profile result;
  result.last_read.assign(sizes.size(), -1);
  for (int step = 0; step < std::ssize(order); ++step) {
    for (const int storage : ops.at(order[step]).reads) result.last_read[storage] = step;
  }
  Bytes live = 0;
  std::vector<InPlace> chosen;
  for (int step = 0; step < std::ssize(order); ++step) {
    const auto dies = [&](int storage) { return result.last_read[storage] == step; };
    const Effect effect = effect_of(order[step], dies, chosen);
    result.before.push_back(live);
    result.during.push_back(live + effect.during);
    result.in_place.insert(result.in_place.end(), chosen.begin(), chosen.end());
    live += effect.after;
  }
  return result;
}

// A maximum bipartite matching of inputs to outputs, by breadth-first augmenting paths.
std::vector<InPlace> Dataflow::largest_matching(const std::vector<InPlace>& pairs) {
  std::map<int, std::vector<int>> inputs_of;
  for (const auto& [input, output] : pairs) inputs_of[output].push_back(input);
  std::map<int, int> output_of, input_of;
  for (const auto& [start, unused] : inputs_of) {
    std::map<int, int> reached_from;
    std::vector<int> queue{start};
    int spare = -1;
    for (std::size_t i = 0; i < queue.size() && spare < 0; ++i) {
      for (const int input : inputs_of.at(queue[i])) {
        if (!reached_from.emplace(input, queue[i]).second) continue;
        if (!output_of.contains(input)) {
          spare = input;
          break;
        }
        queue.push_back(output_of[input]);
      }
    }
    while (spare >= 0) {
      const int output = reached_from[spare];
      output_of[spare] = output;
      spare = std::exchange(input_of.try_emplace(output, -1).first->second, spare);
    }
  }
  return {output_of.begin(), output_of.end()};
}

}  // namespace memstow::order

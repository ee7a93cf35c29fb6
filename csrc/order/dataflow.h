#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace memstow::order {

using Bytes = std::int64_t;
using Order = std::vector<int>;
// An (input, output) pair of storages of equal size, where the op may write the output over the
// input.
using InPlace = std::pair<int, int>;

// A graph reduced to what decides its memory: ops, and the planned storages that they touch.
struct Dataflow {
  struct Op {
    std::vector<int> predecessors;  // all of lower index
    std::vector<int> reads;         // each storage once
    std::vector<int> writes;
    std::vector<InPlace> in_place;
  };

  // Kept storages live to the end. All sizes together must stay below 2^62.
  Dataflow(std::vector<Op> all_ops, std::vector<Bytes> storage_sizes, const std::vector<int>& kept);

  // Chooses as many of an op's in-place pairs as can apply together, among those whose input `dies`
  // at this op. A pair's storages are of equal size, so the most pairs also save the most bytes.
  template <typename Dies>
  void match_in_place(int op, Dies dies, std::vector<InPlace>& chosen) const {
    chosen.clear();
    const std::vector<InPlace>& pairs = ops[op].in_place;
    if (ops[op].writes.size() > 1) {
      std::vector<InPlace> eligible;
      for (const InPlace& pair : pairs) {
        if (dies(pair.first)) eligible.push_back(pair);
      }
      chosen = largest_matching(eligible);
      return;
    }
    for (const InPlace& pair : pairs) {
      if (dies(pair.first)) return chosen.push_back(pair);
    }
  }

  // What an op adds to the live bytes while it runs, and after it has finished.
  struct Effect {
    Bytes during, after;
  };
  template <typename Dies>
  Effect effect_of(int op, Dies dies, std::vector<InPlace>& chosen) const {
    Effect effect{written_bytes[op], lasting_bytes[op]};
    const auto is_freed = [&](int storage) { return !is_kept[storage] && dies(storage); };
    for (const int storage : ops[op].reads) effect.after -= is_freed(storage) ? sizes[storage] : 0;
    match_in_place(op, is_freed, chosen);
    for (const InPlace& pair : chosen) effect.during -= sizes[pair.first];
    return effect;
  }

  // The live bytes before and during each step of one order.
  struct Profile {
    std::vector<Bytes> before, during;
    std::vector<int> last_read;  // by storage: the step, or -1
    std::vector<InPlace> in_place;
  };
  Profile profile(const Order& order) const;

  std::vector<Op> ops;
  std::vector<Bytes> sizes;
  std::vector<bool> is_kept;
  std::vector<std::vector<int>> readers;     // by storage
  std::vector<std::vector<int>> successors;  // by op
  std::vector<Bytes> written_bytes;
  std::vector<Bytes> lasting_bytes;  // written, and then read or kept

 private:
  static std::vector<InPlace> largest_matching(const std::vector<InPlace>& pairs);
};

}  // namespace memstow::order

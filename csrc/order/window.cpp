// A beam search over a window of up to 64 ops. Live bytes depend only on which ops have run, and
// not on their order. So a state is a bit mask of finished ops, with the lowest peak that reaches
// it.

#include <algorithm>
#include <bit>
#include <tuple>
#include <unordered_map>

#include "order/moves.h"

namespace memstow::order {
namespace {

using Mask = std::uint64_t;

struct State {
  Mask done;
  Bytes live, peak;
  std::uint32_t parent;  // in the level before
};

class Window {
 public:
  Window(const Dataflow& graph, const Order& order, const Dataflow::Profile& profile, int first,
         int end)
      : graph_(graph), ops_(order.begin() + first, order.begin() + end), needs_(ops_.size()) {
    std::unordered_map<int, Mask> bit_of;
    for (std::size_t i = 0; i < ops_.size(); ++i) {
      const Mask bit = bit_of[ops_[i]] = Mask{1} << i;
      for (const int earlier : graph.ops[ops_[i]].predecessors) {
        if (bit_of.contains(earlier)) needs_[i] |= bit_of[earlier];
      }
      for (const int storage : graph.ops[ops_[i]].reads) {
        if (profile.last_read[storage] < end) readers_[storage] |= bit;
      }
    }
  }

  // Appends the states that follow from one more op.
  void expand(const State& state, std::uint32_t index, Bytes ceiling, std::vector<State>& next) {
    const std::size_t first_new = next.size();
    for (std::size_t i = 0; i < ops_.size(); ++i) {
      const Mask done = state.done | Mask{1} << i;
      if (done == state.done || (needs_[i] & ~done)) continue;
      const auto dies = [&](int storage) {
        const auto readers = readers_.find(storage);
        return readers != readers_.end() && !(readers->second & ~done);
      };
      const auto [during, after] = graph_.effect_of(ops_[i], dies, chosen_);
      const Bytes peak = std::max(state.peak, state.live + during);
      if (peak >= ceiling) continue;
      // An op that raises neither the peak nor live bytes can only help, so try nothing else.
      const bool is_harmless = peak == state.peak && after <= 0;
      if (is_harmless) next.resize(first_new);
      next.push_back({done, state.live + after, peak, index});
      if (is_harmless) return;
    }
  }

  int op_at(Mask bit) const { return ops_[std::countr_zero(bit)]; }

 private:
  const Dataflow& graph_;
  std::vector<int> ops_;
  std::vector<Mask> needs_;
  std::unordered_map<int, Mask> readers_;  // of the storages that die inside the window
  std::vector<InPlace> chosen_;
};

void keep_the_best(std::vector<State>& states, std::size_t beam_width) {
  std::ranges::sort(states, {}, [](const State& s) { return std::tie(s.done, s.peak, s.parent); });
  states.erase(std::ranges::unique(states, {}, &State::done).begin(), states.end());
  if (states.size() > beam_width) {
    std::ranges::nth_element(states, states.begin() + static_cast<std::ptrdiff_t>(beam_width), {},
                             [](const State& s) { return std::tie(s.live, s.peak, s.done); });
    states.resize(beam_width);
  }
  states.shrink_to_fit();
}

}  // namespace

std::optional<Order> rearrange_window(const Dataflow& graph, const Order& order,
                                      const Dataflow::Profile& profile, int first, int end,
                                      Bytes ceiling, std::size_t beam_width, Effort& effort) {
  Window window(graph, order, profile, first, end);
  const Bytes start = profile.before[first];
  std::vector<std::vector<State>> levels{{State{0, start, start, 0}}};
  for (int step = first; step < end; ++step) {
    std::vector<State> next;
    for (std::uint32_t i = 0; i < levels.back().size(); ++i) {
      window.expand(levels.back()[i], i, ceiling, next);
    }
    effort.spend(20 * (levels.back().size() + next.size()));
    if (next.empty() || effort.is_spent()) return std::nullopt;
    keep_the_best(next, beam_width);
    levels.push_back(std::move(next));
  }
  Order result = order;
  const State* state = &levels.back().front();
  for (int step = end - 1; step >= first; --step) {
    const State* parent = &levels[step - first][state->parent];
    result[step] = window.op_at(state->done ^ parent->done);
    state = parent;
  }
  return result;
}

}  // namespace memstow::order

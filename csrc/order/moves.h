#pragma once

#include <optional>

#include "order/dataflow.h"
#include "util/deadline.h"

// Ways to propose a better order. Each result respects every dependency.
namespace memstow::order {

// A work budget for a search. It counts steps, so that results are reproducible, and uses the
// deadline only as a last resort.
class Effort {
 public:
  Effort(std::int64_t steps, Deadline& deadline) : steps_left_(steps), deadline_(deadline) {}

  void spend(std::size_t steps) { steps_left_ -= static_cast<std::int64_t>(steps); }
  bool is_spent() { return deadline_.passed() || steps_left_ <= 0; }

 private:
  std::int64_t steps_left_;
  Deadline& deadline_;
};

// A depth-first order: each op runs only when a final op needs it, and one input is finished before
// the next begins.
Order depth_first(const Dataflow& graph);

// Follows `order`, but runs at once any op that frees at least as much as it takes.
Order free_early(const Dataflow& graph, const Order& order);

// Moves ops across the one at `step`, so that the fewest bytes are live around it.
Order cut_at(const Dataflow& graph, const Order& order, int step, Effort& effort);

inline constexpr int kMaxWindowOps = 64;

// Reorders steps [first, end) by beam search, so that each needs less than `ceiling`. Empty if it
// finds no way. The result is optimal unless some level has more than `beam_width` sets of ops.
std::optional<Order> rearrange_window(const Dataflow& graph, const Order& order,
                                      const Dataflow::Profile& profile, int first, int end,
                                      Bytes ceiling, std::size_t beam_width, Effort& effort);

}  // namespace memstow::order

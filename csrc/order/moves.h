#pragma once

#include <optional>

#include "order/dataflow.h"
#include "util/deadline.h"

// Ways to propose a better order. Each result respects every dependency.
namespace memstow::order {

// Bounds a search by steps, so that it repeats exactly, and by the deadline as a last resort.
class Effort {
 public:
  Effort(std::int64_t steps, Deadline& deadline) : steps_left_(steps), deadline_(deadline) {}

  void spend(std::size_t steps) { steps_left_ -= static_cast<std::int64_t>(steps); }
  bool is_spent() { return deadline_.passed() || steps_left_ <= 0; }

 private:
  std::int64_t steps_left_;
  Deadline& deadline_;
};

// Runs each op only when an op that nothing depends on needs it, finishing one input at a time.
Order depth_first(const Dataflow& graph);

// Follows `order`, but runs at once any op that frees at least as much as it takes.
Order free_early(const Dataflow& graph, const Order& order);

// Moves ops across the one at `step`, so that the fewest bytes are live around it.
Order cut_at(const Dataflow& graph, const Order& order, int step, Effort& effort);

inline constexpr int kMostWindowOps = 64;

// Rearranges steps [first, end) so that each needs less than `ceiling`, if it finds a way. The
// result is the best there is unless more than `beam_width` sets of ops tie up one level.
std::optional<Order> rearrange_window(const Dataflow& graph, const Order& order,
                                      const Dataflow::Profile& profile, int first, int end,
                                      Bytes ceiling, std::size_t beam_width, Effort& effort);

}  // namespace memstow::order

#include "recompute/rearrange.h"

#include <algorithm>

#include "order/reorder.h"

namespace memstow::recompute {
namespace {

// Converts a timeline to a graph for order::reorder. Each step becomes an op, and each value a
// storage.
order::Dataflow unroll(const Problem& problem, const Timeline& timeline) {
  std::vector<order::Dataflow::Op> steps(timeline.ops.size());
  std::vector<Bytes> sizes;
  std::vector<int> kept, step_of(problem.ops.size());
  std::vector<int> latest(problem.sizes.size(), kNone);
  std::vector<std::vector<int>> users(problem.sizes.size());  // of each storage's latest value

  for (int step = 0; step < timeline.length(); ++step) {
    const Problem::Op& op = problem.ops[timeline.ops[step]];
    auto& [earlier, reads, writes, in_place] = steps[step];
    step_of[timeline.ops[step]] = step;
    for (const int storage : op.reads) {
      reads.push_back(latest[storage]);
      earlier.push_back(users[storage].front());
      users[storage].push_back(step);
    }
    for (const int storage : op.writes) {
      earlier.insert(earlier.end(), users[storage].begin(), users[storage].end());
      users[storage] = {step};
      writes.push_back(latest[storage] = static_cast<int>(sizes.size()));
      sizes.push_back(problem.sizes[storage]);
    }
    for (const auto& [source, result] : op.in_place) {
      in_place.emplace_back(latest[source], latest[result]);
    }
    for (const int other : op.after) earlier.push_back(step_of[other]);

    if (step == timeline.turn_step) kept = reads;
    if (step == timeline.turn_step || step == timeline.length() - 1) {
      for (int other = 0; other < step; ++other) earlier.push_back(other);
    } else if (timeline.turn_step != kNone && step > timeline.turn_step) {
      earlier.push_back(timeline.turn_step);
    }
  }
  return {std::move(steps), std::move(sizes), kept};
}

}  // namespace

Sequence rearrange(const Problem& problem, const Timeline& timeline, double thoroughness,
                   Deadline& deadline) {
  Sequence result = order::reorder(unroll(problem, timeline), deadline, thoroughness);
  for (int& step : result) step = timeline.ops[step];
  return result;
}

}  // namespace memstow::recompute

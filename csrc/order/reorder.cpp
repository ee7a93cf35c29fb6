#include "order/reorder.h"

#include <algorithm>
#include <numeric>

#include "order/moves.h"

namespace memstow::order {
namespace {

// The work budget for each starting order: about a third of a second, and more for a large graph.
constexpr std::int64_t kSteps = 40'000'000, kStepsPerOp = 2'000;
constexpr std::size_t kNarrowBeam = 256;
constexpr std::size_t kWideBeam = 12'870;  // 16 choose 8

// An order and its memory profile. A lower peak is better, and then fewer steps at that peak.
struct Candidate {
  Candidate(const Dataflow& graph, Order ops)
      : order(std::move(ops)),
        profile(graph.profile(order)),
        peak(std::ranges::max(profile.during)),
        steps_at_peak(std::ranges::count(profile.during, peak)) {}

  bool operator<(const Candidate& other) const {
    return std::pair(peak, steps_at_peak) < std::pair(other.peak, other.steps_at_peak);
  }

  Order order;
  Dataflow::Profile profile;
  Bytes peak;
  std::ptrdiff_t steps_at_peak;
};

// Tries ever costlier moves at the first step that reaches the peak.
bool improve(const Dataflow& graph, Candidate& best, Effort& effort) {
  const auto accept = [&](const std::optional<Order>& order) {
    if (!order) return false;
    effort.spend(20 * order->size());
    Candidate candidate(graph, *order);
    if (!(candidate < best)) return false;
    best = std::move(candidate);
    return true;
  };
  const int count = static_cast<int>(best.order.size());
  const std::vector<Bytes>& during = best.profile.during;
  const int step = static_cast<int>(std::ranges::find(during, best.peak) - during.begin());
  const auto window = [&](int width, int lead, std::size_t beam_width) {
    const int first = std::clamp(step - lead, 0, std::max(0, count - width));
    return rearrange_window(graph, best.order, best.profile, first, std::min(count, first + width),
                            best.peak, beam_width, effort);
  };

  if (accept(free_early(graph, best.order))) return true;
  const Order cut = cut_at(graph, best.order, step, effort);
  if (accept(free_early(graph, cut)) || accept(cut)) return true;
  if (accept(window(16, 8, kWideBeam))) return true;
  for (const int lead : {32, 56, 8}) {
    if (accept(window(kMaxWindowOps, lead, kNarrowBeam))) return true;
  }
  return accept(window(kMaxWindowOps, 32, kWideBeam));
}

}  // namespace

Order reorder(const Dataflow& graph, Deadline& deadline, double thoroughness) {
  Order listed(graph.ops.size());
  std::iota(listed.begin(), listed.end(), 0);
  if (listed.empty()) return listed;
  Candidate best(graph, listed);
  const auto steps = static_cast<double>(kSteps + kStepsPerOp * std::ssize(listed));
  for (const Order& start : {listed, depth_first(graph)}) {
    Effort effort(static_cast<std::int64_t>(thoroughness * steps), deadline);
    Candidate candidate(graph, start);
    while (!effort.is_spent() && improve(graph, candidate, effort)) continue;
    if (candidate.peak < best.peak) best = std::move(candidate);
  }
  return best.order;
}

}  // namespace memstow::order

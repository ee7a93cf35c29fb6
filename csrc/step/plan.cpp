#include "step/plan.h"

#include <map>
#include <numeric>

#include "alloc/allocator.h"
#include "check/collisions.h"
#include "pack/pack.h"

namespace memstow::step {
namespace {

// Packing stops once it is within 1/500 of the lower bound.
constexpr std::size_t kShareAboveBound = 500;

// Adds the offsets and the height of one lane's blocks to the plan. False if they would collide.
bool pack_lane(const Recording& slots, double seconds, Plan& plan) {
  std::vector<std::int64_t> sizes, lowers, uppers;
  for (std::size_t i = 0; i < slots.size(); ++i) {
    if (!slots[i].is_planned()) continue;
    sizes.push_back(static_cast<std::int64_t>(slots[i].size));
    lowers.push_back(static_cast<std::int64_t>(i));
    uppers.push_back(slots[i].death);
  }
  const std::size_t bound = lower_bound_of(slots);
  const pack::Options options{kMinAlignment,
                              static_cast<std::int64_t>(bound + bound / kShareAboveBound)};
  Deadline deadline(seconds);
  const pack::Packing packing = pack::pack({sizes, lowers, uppers}, options, deadline);
  if (!find_collisions(sizes, lowers, uppers, packing.offsets, 1).empty()) return false;
  for (std::size_t i = 0; i < lowers.size(); ++i) {
    plan.offsets[static_cast<std::size_t>(lowers[i])] =
        static_cast<std::size_t>(packing.offsets[i]);
  }
  plan.height += static_cast<std::size_t>(packing.height);
  return true;
}

}  // namespace

Plan::Plan(Recording recording)
    : slots(std::move(recording)),
      offsets(slots.size()),
      freed_before(slots.size() + 1),
      lower_bound(lower_bound_of(slots)) {
  for (const Block& slot : slots) {
    if (slot.is_temporary()) ++freed_before[slot.death];
  }
  std::partial_sum(freed_before.begin(), freed_before.end(), freed_before.begin());
}

std::optional<Plan> make_plan(Recording recording, double seconds) {
  Plan plan(std::move(recording));
  std::map<Lane, Recording> by_lane;
  for (std::size_t i = 0; i < plan.slots.size(); ++i) {
    if (!plan.slots[i].is_planned()) continue;
    // The other lanes' blocks stay in the list, as blocks that are not planned.
    by_lane.try_emplace(plan.slots[i].lane, plan.slots.size()).first->second[i] = plan.slots[i];
  }
  for (const auto& [lane, slots] : by_lane) {
    if (!pack_lane(slots, seconds / static_cast<double>(by_lane.size()), plan)) return std::nullopt;
  }
  return plan;
}

}  // namespace memstow::step

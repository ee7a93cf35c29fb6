#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "step/plan.h"
#include "util/bytes.h"

namespace memstow::step {

// A hash that takes in one more number.
constexpr std::uint64_t mix(std::uint64_t hash, std::uint64_t value) {
  return (hash ^ value ^ (hash >> 29)) * 0x9e3779b97f4a7c15;
}

// Follows how much larger than a call's live blocks their slots are.
//
// Blocks that lie loosely in a plan hold more pages than they need. That costs nothing if the call
// stays on the plan to its end, since the plan's pages are there anyway. If it leaves the plan, its
// further blocks come on top. So a call may become loose only if it began as an earlier one did
// that stayed on the plan.
class Looseness {
 public:
  // Counts the call's next block, which would get a slot of `slot_bytes`. That is 0 for no slot.
  void count_allocation(std::size_t bytes, std::size_t slot_bytes) {
    beginning_ = mix(beginning_, bytes);
    spare_bytes_ += spares_.emplace_back(subtract_or_zero(slot_bytes, bytes));
  }
  std::size_t count() const { return spares_.size(); }
  void count_free(std::size_t block) {
    spare_bytes_ -= block < spares_.size() ? spares_[block] : 0;
  }

  // If the call has become loose, a hash of the plan and of the sizes so far.
  std::optional<std::uint64_t> key_if_loose(const Plan& plan) const {
    if (spare_bytes_ <= kMostSpareBytes + plan.height / 100) return std::nullopt;
    return mix(beginning_, plan.id);
  }

 private:
  static constexpr std::size_t kMostSpareBytes = 3 * MiB;

  std::vector<std::size_t> spares_;
  std::size_t spare_bytes_ = 0;
  std::uint64_t beginning_ = 0;
};

}  // namespace memstow::step

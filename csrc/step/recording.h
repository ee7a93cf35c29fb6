#pragma once

#include <cstdint>
#include <vector>

#include "alloc/heap/size_classes.h"

namespace memstow::step {

// The smallest block that a step records. Smaller ones come from the thread's cache, which is
// faster than any plan.
inline constexpr std::size_t kMinRecordedBytes = kSmallLimit;

// One recorded allocation. Time counts recorded allocations, so block i is live from time i up to,
// but not including, its death. A "temporary" is a block that is freed within the call.
struct Block {
  static constexpr std::uint32_t kSurvives = UINT32_MAX;

  std::size_t size;
  std::uint32_t death = kSurvives;
  std::uint32_t origin = 0;
  Lane lane = kNoLane;
  // Part of it is never written. The heap keeps that part out of memory, which an arena cannot.
  bool is_lazy = false;

  bool is_temporary() const { return death != kSurvives; }
  bool is_planned() const { return is_temporary() && !is_lazy; }
};

using Recording = std::vector<Block>;

// The most bytes of planned blocks that are live at once, each padded to the heap's alignment.
std::size_t lower_bound_of(const Recording& recording);
// Whether two recordings have the same number of blocks, with the same lifetimes and lanes.
bool have_same_lifetimes(const Recording& a, const Recording& b);
// These two take recordings with the same lifetimes. covers() says whether each temporary of
// `smaller` fits its slot in `larger`, and merged() takes the larger size of each block.
bool covers(const Recording& larger, const Recording& smaller);
Recording merged(Recording a, const Recording& b);

}  // namespace memstow::step

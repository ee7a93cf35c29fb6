#pragma once

#include <cstdint>
#include <vector>

#include "alloc/heap/size_classes.h"

namespace memstow::step {

// Smaller blocks come from a thread's own cache, which no plan could beat.
inline constexpr std::size_t kLeastRecordedBytes = kSmallLimit;

// Time counts recorded allocations. Block i is live from i up to, but not including, its death.
struct Block {
  static constexpr std::uint32_t kSurvives = UINT32_MAX;

  std::size_t size;
  std::uint32_t death = kSurvives;
  std::uint32_t origin = 0;

  bool is_temporary() const { return death != kSurvives; }
};

using Recording = std::vector<Block>;

// The most bytes of temporaries that are live at once, each padded to the heap's alignment.
std::size_t lower_bound_of(const Recording& recording);
// The same number of blocks, with the same lifetimes.
bool have_one_structure(const Recording& a, const Recording& b);
// These two take recordings of one structure.
bool covers(const Recording& larger, const Recording& smaller);
Recording merged(Recording a, const Recording& b);

}  // namespace memstow::step

#pragma once

#include <algorithm>
#include <cstddef>

#include "util/bytes.h"

// The choice between moving an idle page's memory and mapping fresh memory, for a block that needs
// pages while others are idle. It is a pure function of a few numbers, and touches no memory.
namespace memstow {

struct PlacementInputs {
  std::size_t wanted_pages;
  std::size_t backed_pages;     // in use or idle
  std::size_t peak_used_pages;  // the most that were in use at once
  bool is_limited;              // a byte limit or the headroom check applies
  bool is_steady_state;         // blocks follow a plan, and so return to the same addresses
  bool has_stale_idle_pages;    // some page has been idle since before the steady state began
  // Where moving waits for the device: how many fresh pages the limit and the device have room for.
  std::size_t room_to_avoid_waiting = 0;
};

enum class PageSource { kFresh, kOldestIdle, kNewestIdle };

struct PageChoice {
  PageSource source;
  std::size_t max_pages;  // at least 1; the caller asks again for the rest
};

// How many fresh pages a steady state may add. A plan spans a few more pages than it ever uses at
// once, and without this slack those few would be moved back and forth on every step.
constexpr std::size_t steady_state_slack(const PlacementInputs& inputs) {
  // The check against a limit has assumed that every idle page is reused.
  if (!inputs.is_steady_state || inputs.is_limited) return 0;
  const std::size_t allowed = inputs.peak_used_pages + inputs.peak_used_pages / 100 + 1;
  return subtract_or_zero(allowed, inputs.backed_pages);
}

constexpr PageChoice choose_pages(const PlacementInputs& inputs) {
  // The plan is about to reuse the pages that it freed, so take those that it has never used.
  if (inputs.has_stale_idle_pages) return {PageSource::kOldestIdle, inputs.wanted_pages};
  if (inputs.room_to_avoid_waiting > 0) {
    return {PageSource::kFresh, std::min(inputs.wanted_pages, inputs.room_to_avoid_waiting)};
  }
  if (const std::size_t slack = steady_state_slack(inputs); slack > 0) {
    return {PageSource::kFresh, std::min(inputs.wanted_pages, slack)};
  }
  // The pages freed last may still be in the processor's cache. Taking them also lets any surplus
  // stay idle long enough to be released.
  return {PageSource::kNewestIdle, inputs.wanted_pages};
}

}  // namespace memstow

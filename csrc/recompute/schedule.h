#pragma once

#include "recompute/timeline.h"
#include "util/deadline.h"

// `listed` runs each op once, in an order that works. Its last op is not pure, and stays last.
// Searches count their steps and not the clock, so the deadline serves only to interrupt them.
namespace memstow::recompute {

// Recomputes only what is forgotten. Reordering never raises the peak.
Sequence without_budget(const Problem& problem, const Sequence& listed, bool reorder,
                        Deadline& deadline);

// The cheapest sequence found whose peak is within the budget. Where there is none, the cheapest
// with the lowest peak found. That peak does not depend on `costs`, and every budget from it up is
// met, so measured costs cannot make a budget pass in one process and fail in the next.
Sequence within_budget(const Problem& problem, const Sequence& listed,
                       const std::vector<double>& costs, Bytes budget, Deadline& deadline);

}  // namespace memstow::recompute

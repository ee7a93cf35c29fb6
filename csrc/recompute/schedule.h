#pragma once

#include "recompute/timeline.h"
#include "util/deadline.h"

// Schedules that lower the peak by recomputing values. `listed` is a valid order that runs each op
// once. Its last op is not pure, and stays last. The searches count steps and not time, so the
// deadline serves only to interrupt them.
namespace memstow::recompute {

// A sequence that recomputes only the forgotten storages. Reordering never raises the peak.
Sequence without_budget(const Problem& problem, const Sequence& listed, bool reorder,
                        Deadline& deadline);

// The cheapest sequence found whose peak is within the budget. Where there is none, the cheapest
// with the lowest peak found. That peak does not depend on `costs`, and every budget from it up is
// met, so measured costs cannot make a budget pass in one process and fail in the next.
// A search that `is_quick` meets the same budgets, with less effort to make the sequence cheap.
Sequence within_budget(const Problem& problem, const Sequence& listed,
                       const std::vector<double>& costs, Bytes budget, Deadline& deadline,
                       bool is_quick = false);

// Lowers the peak of a sequence that was found for other sizes, with about a second of work.
Sequence improved(const Problem& problem, const Sequence& sequence,
                  const std::vector<double>& costs, std::size_t listed_length, Deadline& deadline);

}  // namespace memstow::recompute

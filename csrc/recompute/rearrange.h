#pragma once

#include "recompute/timeline.h"
#include "util/deadline.h"

namespace memstow::recompute {

// The same runs in an order with as low a peak as order::reorder finds. None crosses the turn.
Sequence rearrange(const Problem& problem, const Timeline& timeline, double thoroughness,
                   Deadline& deadline);

}  // namespace memstow::recompute

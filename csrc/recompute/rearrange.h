#pragma once

#include "recompute/timeline.h"
#include "util/deadline.h"

namespace memstow::recompute {

// Reorders a timeline's steps for as low a peak as order::reorder finds. No step crosses the turn.
Sequence rearrange(const Problem& problem, const Timeline& timeline, double thoroughness,
                   Deadline& deadline);

}  // namespace memstow::recompute

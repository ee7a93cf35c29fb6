#pragma once

#include "step/origins.h"

namespace memstow {

// Returns a function that gives the calling thread's innermost Python line of the user's own,
// as "model.py:12". The function needs no GIL. Its result is empty for a thread that Python does
// not know, on a Python whose frames it cannot read, and once Python has begun to exit.
step::OriginReader origin_reader();

}  // namespace memstow

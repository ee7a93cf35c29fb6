#pragma once

#include "step/origins.h"

namespace memstow {

// Gives a function that needs no GIL, and reads the calling thread's innermost line outside the
// frameworks, as "model.py:12". That is empty for a thread that Python does not know, on a Python
// whose frames it cannot read, and once Python has begun to exit.
step::OriginReader origin_reader();

}  // namespace memstow

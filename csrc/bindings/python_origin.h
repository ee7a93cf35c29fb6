#pragma once

#include <string>

namespace memstow {

// The innermost line of the calling thread that is outside PyTorch, as "model.py:12". It needs no
// GIL. Empty for a thread that Python does not know, and on a Python whose frames it cannot read.
std::string python_origin();

// Waits for any thread that is in python_origin, which from then on is empty. Call it before Python
// is finalised, since that frees the frames of threads that are still running.
void close_python_origins();

}  // namespace memstow

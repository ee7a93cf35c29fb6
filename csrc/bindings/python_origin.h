#pragma once

#include <string>

namespace memstow {

// The innermost line of the calling thread that is outside PyTorch, as "model.py:12". It needs no
// GIL. Empty for a thread that Python does not know, and on a Python whose frames it cannot read.
std::string python_origin();

}  // namespace memstow

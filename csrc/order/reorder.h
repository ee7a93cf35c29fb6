#pragma once

#include "order/dataflow.h"
#include "util/deadline.h"

namespace memstow::order {

// Returns the order with the lowest peak that it finds, or the listed order if none is lower.
// With a thoroughness of 1, graphs of up to 16 ops always get the best order there is.
Order reorder(const Dataflow& graph, Deadline& deadline, double thoroughness = 1);

}  // namespace memstow::order

#pragma once

#include "order/dataflow.h"
#include "util/deadline.h"

namespace memstow::order {

// An order with as low a peak as it can find, and the listed order unless that peak is lower.
// Graphs of up to 16 ops always get the best order there is.
Order reorder(const Dataflow& graph, Deadline& deadline);

}  // namespace memstow::order

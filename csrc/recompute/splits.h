#pragma once

#include "recompute/timeline.h"

namespace memstow::recompute {

// A split frees a value that lies idle across the peak, and makes it again before its next read:
//
//   a = f(x)  g(a) ......peak...... h(a)     becomes     a = f(x)  g(a) ..peak..  a = f(x)  h(a)
//
// Each input of f is then either kept for longer or made again in the same way.
struct Split {
  int step;            // where the ops go in
  Sequence remat_ops;  // the ops
  // Also drops the next run of each of those ops, and holds its result instead.
  bool replaces_later_runs;
  double score;  // estimated excess removed for each unit of cost
};

// Every split that may lower the area above `target`, in several variants.
std::vector<Split> propose_splits(const Problem& problem, const std::vector<double>& costs,
                                  const Timeline& timeline, Bytes target);

Sequence with_split(const Split& split, const Sequence& sequence);

// Inserts the ops that recompute each forgotten storage before it is read. Throws if that cannot be
// done.
Sequence recompute_forgotten(const Problem& problem, const Sequence& sequence);

}  // namespace memstow::recompute

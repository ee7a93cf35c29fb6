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
  Bytes freed;         // the size of the value
  double cost;         // that of the ops
  Sequence remat_ops;  // the ops
  // Also drops the next run of each of those ops, and holds its result instead.
  bool replaces_later_runs;
  double score;  // estimated excess removed for each unit of cost
};

struct Proposals {
  std::vector<Split> splits;
  std::int64_t work;  // how many inputs were looked at to find them
};

// Every split of about `longest` ops or fewer that may lower the area above `target`, in several
// variants.
Proposals propose_splits(const Problem& problem, const std::vector<double>& costs,
                         const Timeline& timeline, Bytes target, int longest);

// Applies one or more splits of the same timeline.
Sequence with_splits(const Problem& problem, std::vector<const Split*> splits,
                     const Sequence& sequence);

// Inserts the ops that recompute each forgotten storage before it is read. Throws if that cannot be
// done.
Sequence recompute_forgotten(const Problem& problem, const Sequence& sequence);

}  // namespace memstow::recompute

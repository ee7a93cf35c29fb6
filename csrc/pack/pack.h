#pragma once

#include "pack/problem.h"
#include "util/deadline.h"

namespace memstow::pack {

struct Options {
  std::int64_t alignment = 1;
  // A height in bytes at which to stop, though it be above the bound.
  std::int64_t sufficient_height = 0;
  // After a short search, stop within this fraction above the bound.
  double tolerance = 0;
};

// Sizes count as padded to the alignment, in the height and in the bound.
struct Packing {
  std::vector<std::int64_t> offsets;
  std::int64_t height = 0;
  std::int64_t lower_bound = 0;  // the peak of live bytes
  bool optimal = false;          // proved, though the height may be above the bound
};

// The first pass runs to its end whatever the deadline. Only the deadline depends on the clock, so
// a search that ends before it always gives the same result. Throws std::invalid_argument.
Packing pack(const Buffers& buffers, const Options& options, Deadline& deadline);

}  // namespace memstow::pack

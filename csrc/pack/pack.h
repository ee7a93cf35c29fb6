#pragma once

#include "pack/problem.h"
#include "util/deadline.h"

namespace memstow::pack {

struct Options {
  std::int64_t alignment = 1;
  // Stop at this height in bytes, even if it is above the lower bound.
  std::int64_t sufficient_height = 0;
  // After a short search, stop within this fraction above the bound.
  double tolerance = 0;
};

// The result of pack(). The height and the bound count sizes as padded to the alignment.
struct Packing {
  std::vector<std::int64_t> offsets;
  std::int64_t height = 0;
  std::int64_t lower_bound = 0;  // the peak of live bytes
  bool optimal = false;          // proved, though the height may be above the bound
};

// Gives each buffer an offset, so that buffers which are live together never overlap and the total
// height is low. The first pass always finishes, whatever the deadline. A search that ends before
// the deadline always gives the same result. Throws std::invalid_argument.
Packing pack(const Buffers& buffers, const Options& options, Deadline& deadline);

}  // namespace memstow::pack

#pragma once

#include <limits>

#include "tape/tape.h"

// Chooses what to drop. A *segment* is a set of dropped values that are made from one another, and
// so come back together. While each segment has room, every op runs again at most once, and a drop
// costs only the ops that make the value itself. So the cheapest seconds for each byte go first,
// as long as a segment stays within the square root of (the pass's bytes x the value's bytes).
// Beyond that, a larger segment would take more than the drop saves.
//
// If that is not enough, recomputing may be *nested*: parts of a segment are dropped again while it
// comes back. Then a drop is charged for its whole segment, as in Dynamic Tensor Rematerialization
// (Kirisame et al., ICLR 2021).
namespace memstow::tape {

// A smaller storage takes about as much memory as its record does.
inline constexpr std::size_t kLeastDroppedBytes = 512;

// Callers let it free one part in this many of their limit beyond what they need.
inline constexpr std::size_t kLimitsPerSpare = 256;

// A drop also takes two checksums, which cost these seconds for each byte and for each storage.
struct CheckCost {
  double per_byte, per_storage;
};
// They read the bytes twice. On an accelerator they also launch some ten kernels.
inline constexpr CheckCost kCheckCostOnCpu{1e-10, 2e-6}, kCheckCostOnAccelerator{4e-12, 5e-5};

struct Demand {
  std::size_t bytes = 0;
  // More that it may free if that is as cheap, so that the next allocations find room.
  std::size_t spare_bytes = 0;
  double most_seconds_per_byte = std::numeric_limits<double>::infinity();
  bool is_nested = false;
  std::size_t least_bytes = kLeastDroppedBytes;
};

bool can_drop(const Storage& storage);

class Evictor {
 public:
  Evictor(Tape& tape, CheckCost check_cost) : tape_(tape), check_cost_(check_cost) {}

  // Returns the bytes that it has freed, which may be too few.
  std::size_t evict(const Demand& demand);
  void begin_pass() { largest_segment_bytes_ = 0, has_nested_ = false; }

 private:
  void measure(Storage& storage);
  double seconds_per_byte(const Storage& storage, bool is_nested) const;
  bool suits_one_level(const Storage& storage) const;

  Tape& tape_;
  const CheckCost check_cost_;
  std::size_t largest_segment_bytes_ = 0;
  bool has_nested_ = false;
  std::vector<Value*> open_;
};

}  // namespace memstow::tape

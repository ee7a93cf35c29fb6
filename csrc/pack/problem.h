#pragma once

#include <cstdint>
#include <random>
#include <span>
#include <vector>

namespace memstow::pack {

// Sizes and offsets. All sizes together stay below 2^63, so any two such sums can be added.
using Height = std::uint64_t;

// Buffers as plain arrays. Each is live for lower <= t < upper.
struct Buffers {
  std::span<const std::int64_t> sizes, lowers, uppers;
};

// A buffer over sections [first, end), with its size in the problem's units.
struct Item {
  int first;
  int end;
  Height size;
  double lifetime;  // in the caller's time
  int input_index;
};

// A packing problem. Time is cut into the fewest sections that keep every overlap, and a section's
// load is the total size live in it.
//
//   offset
//     3 |       [ c     ]       a and c never meet, so they could share offsets.
//     2 | [ b     ]             Sections: {a, b} and {b, c}.
//     0 | [ a ]
//       +---------------- time
struct Problem {
  // Pads sizes to `alignment` and leaves out empty buffers. Throws std::invalid_argument.
  Problem(const Buffers& buffers, std::int64_t alignment);

  Height height_of(const std::vector<Height>& offsets) const;

  std::vector<Item> items;  // by first section
  std::vector<Height> loads;
  std::vector<Height> highest_loads;  // for each item, over its sections
  Height unit = 0;                    // bytes
  Height lower_bound = 0;             // the highest load
};

// Random numbers that are the same on every platform, which the standard distributions do not
// promise.
class Random {
 public:
  double uniform() { return static_cast<double>(engine_() >> 11) * 0x1p-53; }

 private:
  std::mt19937_64 engine_;
};

}  // namespace memstow::pack

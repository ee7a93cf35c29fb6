#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "util/bytes.h"

namespace memstow::forecast {

// The time of one kind of move. A large piece is quicker for each byte, since it has huge pages.
struct Pace {
  static constexpr std::array kSizes{256 * KiB, 2 * MiB, 8 * MiB};
  double seconds_for(std::size_t bytes) const;

  // For one piece of each of those sizes.
  std::array<double, kSizes.size()> seconds{};
};

// What the pager's moves take while the page cache has room.
struct Paces {
  Pace writing, reading, releasing, pulling;
  // For memory that is touched for the first time.
  Pace faulting;
};

// Times a real mover on a few megabytes. Empty if no folder can be written to.
std::optional<Paces> measure_paces(const std::vector<std::string>& folders);

}  // namespace memstow::forecast

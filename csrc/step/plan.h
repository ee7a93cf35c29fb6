#pragma once

#include <optional>

#include "step/recording.h"

namespace memstow::step {

// The arena offset of each temporary of a recording. If a planned range is in use, the block is
// allocated normally. Each lane has an arena of its own.
struct Plan {
  explicit Plan(Recording recording);

  Recording slots;
  std::vector<std::size_t> offsets;
  std::vector<std::uint32_t> freed_before;  // by time: how many blocks have died by then
  std::size_t height = 0;                   // of all lanes together
  std::size_t lower_bound;
  std::uint64_t id = 0;
  std::uint64_t last_used = 0;
};

// Packs a recording, stopping near the lower bound or after `seconds`. Empty if the result fails
// the collision check.
std::optional<Plan> make_plan(Recording recording, double seconds);

}  // namespace memstow::step

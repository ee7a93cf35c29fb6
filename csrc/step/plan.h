#pragma once

#include <optional>

#include "step/recording.h"

namespace memstow::step {

// Where each temporary of a recording goes. It is only advice: the heap refuses a range in use.
struct Plan {
  explicit Plan(Recording recording);

  Recording slots;
  std::vector<std::size_t> offsets;
  std::vector<std::uint32_t> freed_before;  // by time: how many blocks have died by then
  std::size_t height = 0;
  std::size_t lower_bound;
  std::uint64_t id = 0;
  std::uint64_t last_used = 0;
};

// Stops near the bound, or after `seconds`. Empty if the check fails.
std::optional<Plan> make_plan(Recording recording, double seconds);

}  // namespace memstow::step

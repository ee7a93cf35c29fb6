#pragma once

#include <cstddef>
#include <limits>

namespace memstow {

static_assert(sizeof(std::size_t) == 8, "memstow needs a 64-bit platform");

inline constexpr std::size_t KiB = 1024;
inline constexpr std::size_t MiB = 1024 * KiB;
inline constexpr std::size_t GiB = 1024 * MiB;
inline constexpr std::size_t kUnlimited = std::numeric_limits<std::size_t>::max();

constexpr std::size_t round_down(std::size_t value, std::size_t unit) {
  return value / unit * unit;
}

constexpr std::size_t round_up(std::size_t value, std::size_t unit) {
  return round_down(value + unit - 1, unit);
}

constexpr std::size_t subtract_or_zero(std::size_t value, std::size_t amount) {
  return value > amount ? value - amount : 0;
}

}  // namespace memstow

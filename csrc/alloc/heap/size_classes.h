#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "alloc/allocator.h"
#include "util/bytes.h"

namespace memstow {

// Blocks below this size come from slabs, through a cache for each thread.
inline constexpr std::size_t kSmallLimit = 64 * KiB;
// The last two classes are for blocks of up to 16 and 32 bytes that need no greater alignment.
inline constexpr std::size_t kAlignedClassCount = 64, kClassCount = kAlignedClassCount + 2;
inline constexpr std::size_t kTinyAlignment = 16, kMaxTinyBytes = 32;

// The size class of a small block. Classes are 64 bytes apart up to 1 KiB. Above that each doubling
// has eight classes, so rounding wastes at most 12.5%.
constexpr std::size_t compute_size_class(std::size_t bytes) {
  const std::size_t last = bytes - 1;
  const std::size_t shift = static_cast<std::size_t>(std::bit_width(last | 512)) - 4;
  return (shift - 6) * 8 + (last >> shift);
}

inline constexpr auto kClassByUnits = [] {
  std::array<std::uint8_t, kSmallLimit / kMinAlignment> classes{};
  for (std::size_t i = 0; i < classes.size(); ++i) {
    classes[i] = static_cast<std::uint8_t>(compute_size_class((i + 1) * kMinAlignment));
  }
  return classes;
}();

constexpr std::size_t size_class_of(std::size_t bytes) {
  return kClassByUnits[(bytes - 1) / kMinAlignment];
}

constexpr std::size_t tiny_class_of(std::size_t bytes) {
  return kAlignedClassCount + (bytes > kTinyAlignment);
}

inline constexpr std::array<std::uint32_t, kClassCount> kClassBytes = [] {
  std::array<std::uint32_t, kClassCount> sizes{};
  for (std::uint32_t bytes = kMinAlignment; bytes <= kSmallLimit; bytes += kMinAlignment) {
    sizes[size_class_of(bytes)] = bytes;
  }
  for (const std::uint32_t bytes : {16u, 32u}) sizes[tiny_class_of(bytes)] = bytes;
  return sizes;
}();

static_assert(size_class_of(1) == 0 && size_class_of(kSmallLimit - 1) == kAlignedClassCount - 1);

// One slot of a slab, and the place where its requested size is stored.
struct SmallBlock {
  void* data;
  std::uint16_t* requested_bytes;  // kept outside the block, which may be on another device
};

}  // namespace memstow

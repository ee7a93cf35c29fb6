#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <random>
#include <vector>

#include "alloc/heap/heap.h"
#include "device/host_device.h"
#include "harness.h"

namespace memstow {

// Few addresses, so that the heap fits in the gaps that ThreadSanitizer leaves.
struct SmallHost : HostDevice {
  std::size_t capacity_bytes() const override { return 4 * GiB; }
};

// A block with a mark of its own in each system page that it touches, and at both ends.
struct MarkedBlock {
  unsigned char* data = nullptr;
  std::size_t bytes = 0;
  std::size_t marked_bytes = 0;
  unsigned char mark = 0;

  void write(unsigned char new_mark, std::size_t extent) {
    mark = new_mark;
    marked_bytes = extent;
    for (std::size_t i = 0; i < extent; i += 4 * KiB) data[i] = mark;
    data[bytes - 1] = mark;
  }
  bool is_intact() const {
    for (std::size_t i = 0; i < marked_bytes; i += 4 * KiB) {
      if (data[i] != mark) return false;
    }
    return data[bytes - 1] == mark;
  }
};

[[gnu::always_inline]] inline MarkedBlock make_block(Allocator& allocator, std::size_t bytes,
                                                     unsigned char mark = 1) {
  MarkedBlock block{static_cast<unsigned char*>(allocator.allocate(bytes)), bytes};
  block.write(mark, bytes);
  return block;
}

inline void check_and_free(Allocator& allocator, const MarkedBlock& block) {
  CHECK(block.is_intact());
  CHECK(allocator.deallocate(block.data));
}

// From 1 byte to below 2^bits, evenly by logarithm; a quarter are powers of two or next to one.
inline std::size_t random_size(std::mt19937_64& random, std::size_t bits) {
  const std::size_t least = std::size_t{1} << random() % bits;
  if (random() % 4 == 0) return std::max<std::size_t>(1, least + random() % 3 - 1);
  return least + random() % least;
}

inline std::size_t resident_bytes(const void* data, std::size_t bytes) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::uintptr_t start = round_down(reinterpret_cast<std::uintptr_t>(data), page);
  std::size_t resident = 0;
  for (std::size_t at = 0; at < bytes; at += page) {
    unsigned char flag = 0;
    if (mincore(reinterpret_cast<void*>(start + at), page, &flag) == 0)
      resident += (flag & 1) * page;
  }
  return resident;
}

inline bool runs_out(Allocator& allocator, std::size_t bytes) {
  try {
    allocator.deallocate(allocator.allocate(bytes));
    return false;
  } catch (const OutOfMemory&) {
    return true;
  }
}

}  // namespace memstow

#pragma once

#include <algorithm>
#include <atomic>
#include <utility>

#include "alloc/size_classes.h"

namespace memstow {

class Heap;

// Changes to the heap's counters that one thread has not yet reported.
struct Tally {
  std::int64_t live_bytes = 0;
  std::int64_t peak_live_bytes = 0;  // the highest that live_bytes has been
  std::uint64_t allocations = 0;

  void count_allocation(std::size_t bytes) {
    live_bytes += static_cast<std::int64_t>(bytes);
    peak_live_bytes = std::max(peak_live_bytes, live_bytes);
    ++allocations;
  }
  void count_free(std::size_t bytes) { live_bytes -= static_cast<std::int64_t>(bytes); }
  void append(const Tally& later) {
    peak_live_bytes = std::max(peak_live_bytes, live_bytes + later.peak_live_bytes);
    live_bytes += later.live_bytes;
    allocations += later.allocations;
  }
};

// One thread's free small blocks.
//
// Its own thread uses it while `busy` or under the heap's lock. Any other thread must first freeze
// the heap's caches, which is how release() empties the cache of a thread that is asleep.
class alignas(64) ThreadCache {
 public:
  explicit ThreadCache(Heap& owner) : heap(owner) {}

  // How many blocks of a class to fetch from the slabs, or hand back, at once.
  static std::size_t batch_size(std::size_t size_class) {
    return std::clamp<std::size_t>(64 * KiB / kClassBytes[size_class], 2, kMostBlocks / 2);
  }

  std::size_t count(std::size_t size_class) const { return counts_[size_class]; }
  bool has_room(std::size_t size_class) const {
    return counts_[size_class] < kMostBlocks && bytes_ + kClassBytes[size_class] <= kMostBytes;
  }
  void push(std::size_t size_class, SmallBlock block) {
    bytes_ += kClassBytes[size_class];
    blocks_[size_class][counts_[size_class]++] = block;
  }
  SmallBlock pop(std::size_t size_class) {
    bytes_ -= kClassBytes[size_class];
    return blocks_[size_class][--counts_[size_class]];
  }

  // Passes the `wanted` least recently freed blocks of a class to `take`.
  template <typename Take>
  void shed(std::size_t size_class, std::size_t wanted, Take take) {
    SmallBlock* blocks = blocks_[size_class];
    for (std::size_t i = 0; i < wanted; ++i) take(blocks[i].data);
    std::copy(blocks + wanted, blocks + counts_[size_class], blocks);
    counts_[size_class] = static_cast<std::uint16_t>(counts_[size_class] - wanted);
    bytes_ -= wanted * kClassBytes[size_class];
  }

  Heap& heap;
  ThreadCache* previous = nullptr;  // in the heap's list
  ThreadCache* next = nullptr;
  Tally tally;
  std::atomic<bool> busy = false;

 private:
  static constexpr std::size_t kMostBlocks = 64;
  static constexpr std::size_t kMostBytes = 4 * MiB;

  std::size_t bytes_ = 0;
  std::uint16_t counts_[kClassCount] = {};
  // One spare entry a class keeps the stacks' tops out of each other's processor cache sets.
  SmallBlock blocks_[kClassCount][kMostBlocks + 1];
};

}  // namespace memstow

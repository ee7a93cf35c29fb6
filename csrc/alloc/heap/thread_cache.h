#pragma once

#include <algorithm>
#include <atomic>
#include <utility>

#include "alloc/heap/size_classes.h"

namespace memstow {

class Heap;

// Changes to the heap's counters that one thread has not yet reported.
struct Tally {
  std::int64_t live_bytes = 0;
  std::int64_t peak_live_bytes = 0;  // the highest that live_bytes has been
  std::uint64_t allocations = 0;

  void count_allocation(std::size_t bytes) {
    live_bytes += static_cast<std::int64_t>(bytes);
    if (live_bytes > peak_live_bytes) [[unlikely]]
      peak_live_bytes = live_bytes;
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
  explicit ThreadCache(Heap& owner) : heap(owner) {
    for (std::size_t i = 0; i < kClassCount; ++i) {
      stacks_[i] = {blocks_[i], blocks_[i], blocks_[i] + kMostBlocks, kClassBytes[i]};
    }
  }

  // How many blocks of a class to fetch from the slabs, or hand back, at once.
  static std::size_t batch_size(std::size_t size_class) {
    return std::clamp<std::size_t>(64 * KiB / kClassBytes[size_class], 2, kMostBlocks / 2);
  }

  std::size_t count(std::size_t size_class) const {
    return static_cast<std::size_t>(stacks_[size_class].top - stacks_[size_class].bottom);
  }
  bool is_empty(std::size_t size_class) const {
    return stacks_[size_class].top == stacks_[size_class].bottom;
  }
  bool has_room(std::size_t size_class) const {
    const Stack& stack = stacks_[size_class];
    return stack.top != stack.ceiling && stack.block_bytes <= spare_bytes_;
  }
  void push(std::size_t size_class, SmallBlock block) {
    spare_bytes_ -= stacks_[size_class].block_bytes;
    *stacks_[size_class].top++ = block;
  }
  SmallBlock pop(std::size_t size_class) {
    spare_bytes_ += stacks_[size_class].block_bytes;
    return *--stacks_[size_class].top;
  }

  // Passes the `wanted` least recently freed blocks of a class to `take`.
  template <typename Take>
  void shed(std::size_t size_class, std::size_t wanted, Take take) {
    Stack& stack = stacks_[size_class];
    for (std::size_t i = 0; i < wanted; ++i) take(stack.bottom[i].data);
    if (wanted > 0) stack.top = std::copy(stack.bottom + wanted, stack.top, stack.bottom);
    spare_bytes_ += wanted * stack.block_bytes;
  }

  Heap& heap;
  ThreadCache* previous = nullptr;  // in the heap's list
  ThreadCache* next = nullptr;
  Tally tally;
  std::atomic<bool> busy = false;

 private:
  static constexpr std::size_t kMostBlocks = 64;
  static constexpr std::size_t kMostBytes = 4 * MiB;

  struct Stack {
    SmallBlock *top, *bottom, *ceiling;
    std::size_t block_bytes;
  };

  std::size_t spare_bytes_ = kMostBytes;
  alignas(32) Stack stacks_[kClassCount];
  // One spare entry a class keeps the stacks' tops out of each other's processor cache sets.
  SmallBlock blocks_[kClassCount][kMostBlocks + 1];
};

}  // namespace memstow

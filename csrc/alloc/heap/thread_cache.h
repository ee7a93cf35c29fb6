#pragma once

#include <algorithm>
#include <atomic>
#include <utility>

#include "alloc/heap/size_classes.h"

namespace memstow {

class Heap;

// Allocation counters. Each thread keeps its own changes in one, and the slow path appends them to
// the heap's.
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

// One thread's cache of free small blocks, with a stack for each size class.
//
// Its own thread may use it while `busy` is set, or under the heap's lock. Any other thread must
// first freeze the heap's caches. That is how release() empties the cache of a sleeping thread.
class alignas(64) ThreadCache {
 public:
  explicit ThreadCache(Heap& owner) : heap(owner) {
    for (std::size_t i = 0; i < kClassCount; ++i) {
      stacks_[i] = {blocks_[i], blocks_[i], blocks_[i] + kMaxBlocks, kClassBytes[i]};
    }
  }

  // How many blocks of a class to fetch from the slabs, or hand back, at once.
  static std::size_t batch_size(std::size_t size_class) {
    return std::clamp<std::size_t>(64 * KiB / kClassBytes[size_class], 2, kMaxBlocks / 2);
  }

  std::size_t count(std::size_t size_class) const {
    return static_cast<std::size_t>(stacks_[size_class].top - stacks_[size_class].bottom);
  }
  bool is_empty(std::size_t size_class) const {
    return stacks_[size_class].top == stacks_[size_class].bottom;
  }
  bool contains(std::size_t size_class, const void* data) const {
    const Stack& stack = stacks_[size_class];
    return std::ranges::find(stack.bottom, stack.top, data, &SmallBlock::data) != stack.top;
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

  // Removes the `wanted` oldest blocks of a class, and passes each to `take`.
  template <typename Take>
  void flush(std::size_t size_class, std::size_t wanted, Take take) {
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
  static constexpr std::size_t kMaxBlocks = 64;
  static constexpr std::size_t kMaxBytes = 4 * MiB;

  struct Stack {
    SmallBlock *top, *bottom, *ceiling;
    std::size_t block_bytes;
  };

  std::size_t spare_bytes_ = kMaxBytes;
  alignas(32) Stack stacks_[kClassCount];
  // The extra entry in each row staggers the stacks, so that their tops do not compete for the same
  // sets of the processor's cache.
  SmallBlock blocks_[kClassCount][kMaxBlocks + 1];
};

}  // namespace memstow

#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <new>

#include "device/device.h"

namespace memstow {

using Clock = std::chrono::steady_clock;

// The counters that every allocator keeps.
struct AllocatorStats {
  std::size_t live_bytes = 0;  // as requested, before any rounding
  std::size_t peak_live_bytes = 0;
  std::size_t reserved_bytes = 0;  // taken from the device, in use or not
  std::size_t peak_reserved_bytes = 0;
  std::uint64_t allocations = 0;
  std::uint64_t device_calls = 0;
  std::uint64_t page_moves = 0;
};

// The live bytes now, and their peak since the last Allocator::take_usage().
struct LiveUsage {
  std::size_t live_bytes = 0;
  std::size_t peak_bytes = 0;
};

// What the caller expects to do with a block. It guides how large blocks get their pages.
enum class Use : std::uint8_t {
  kOnce,     // unknown; a large one may be a workspace that is never written in full
  kDense,    // an array that will be filled, so it gets huge pages at once
  kPlanned,  // it returns to the same pages on every step, so they stay resident
  kInFile,   // it needs only addresses: see Heap::lend()
};

// The description of a block to allocate.
struct Request {
  Request(std::size_t wanted_bytes, std::size_t wanted_alignment = kMinAlignment,
          Use wanted_use = Use::kOnce, bool wants_zeros = false)
      : bytes(wanted_bytes),
        alignment(static_cast<std::uint32_t>(std::min<std::size_t>(wanted_alignment, UINT32_MAX))),
        use(wanted_use),
        zeroed(wants_zeros) {}

  // Throws std::invalid_argument unless the alignment is a power of two, at most 2 MiB.
  void check() const;

  // These total sixteen bytes, so that a Request is passed in registers.
  std::size_t bytes;
  std::uint32_t alignment;
  Use use;
  bool zeroed;
  Lane lane = kNoLane;
};

// The settings that all kinds of allocator share.
struct MemoryPolicy {
  std::size_t limit_bytes = kUnlimited;
  bool heed_headroom = false;  // refuse to grow past what the device, or the cgroup, has free
  bool huge_pages = true;
};

// Why an allocation failed, or kNone if it did not.
enum class Shortage { kNone, kLimit, kHeadroom, kDevice };

// The error for a failed allocation. It stores its message inline, since malloc may be failing too.
class OutOfMemory : public std::bad_alloc {
 public:
  OutOfMemory(Shortage cause, std::size_t requested_bytes, const AllocatorStats& stats,
              std::size_t limit_bytes, const Device& device);
  // For a kernel that has come to its workspace limit.
  OutOfMemory(std::size_t requested_bytes, std::size_t cap_bytes);
  const char* what() const noexcept override { return message_; }

 private:
  char message_[512];
};

// Hands out blocks of one device's memory. Thread-safe.
class Allocator {
 public:
  virtual ~Allocator() = default;

  // Returns a block, or null for zero bytes. When memory is short it releases its cache and tries
  // again. If that fails it throws OutOfMemory, and the allocator stays usable.
  virtual void* allocate(Request request) = 0;
  // Frees a block, from any thread. Returns false, doing nothing, for another allocator's pointer.
  virtual bool deallocate(void* block) noexcept = 0;
  // Like deallocate(), but returns the memory to the device instead of caching it.
  virtual bool deallocate_directly(void* block) noexcept = 0;
  // The bytes that were requested for a live block, or 0 for another allocator's pointer.
  virtual std::size_t size_of(void* block) noexcept = 0;
  // Resizes a block to `bytes`, which must not be 0, and returns its address. Returns null if that
  // would need a copy.
  virtual void* resize(void* block, std::size_t bytes) noexcept = 0;
  // Returns cached memory to the device, and says how many bytes that was.
  virtual std::size_t release() = 0;
  virtual AllocatorStats stats() = 0;
  virtual void reset_peak() = 0;
  // Returns the live bytes and their peak since the last call, and starts a new peak. This peak is
  // independent of the one in stats().
  virtual LiveUsage take_usage() = 0;
};

}  // namespace memstow

#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <new>

#include "device/device.h"

namespace memstow {

using Clock = std::chrono::steady_clock;

struct AllocatorStats {
  std::size_t live_bytes = 0;  // as requested, before any rounding
  std::size_t peak_live_bytes = 0;
  std::size_t reserved_bytes = 0;  // taken from the device, in use or not
  std::size_t peak_reserved_bytes = 0;
  std::uint64_t allocations = 0;
  std::uint64_t device_calls = 0;
  std::uint64_t page_moves = 0;
};

struct LiveUsage {
  std::size_t live_bytes = 0;
  std::size_t peak_bytes = 0;
};

enum class Use : std::uint8_t {
  kOnce,     // a large one may be a workspace that is never written in full
  kDense,    // an array, whose owner expects huge pages from the first write
  kPlanned,  // it comes back to the same pages, so they are not swapped for untouched ones
};

struct Request {
  Request(std::size_t wanted_bytes, std::size_t wanted_alignment = kMinAlignment,
          Use wanted_use = Use::kOnce, bool wants_zeros = false)
      : bytes(wanted_bytes),
        alignment(static_cast<std::uint32_t>(std::min<std::size_t>(wanted_alignment, UINT32_MAX))),
        use(wanted_use),
        zeroed(wants_zeros) {}

  // Throws std::invalid_argument unless the alignment is a power of two, at most 2 MiB.
  void check() const;

  // Sixteen bytes in all, so that it travels in registers.
  std::size_t bytes;
  std::uint32_t alignment;
  Use use;
  bool zeroed;
};

// What every kind of allocator is told about its memory.
struct MemoryPolicy {
  std::size_t limit_bytes = kUnlimited;
  bool heed_headroom = false;  // refuse growth that the device, or the cgroup, cannot bear
  bool huge_pages = true;
};

// What stood in the way of an allocation.
enum class Shortage { kNone, kLimit, kHeadroom, kDevice };

// Holds its message inline, since malloc may be failing too.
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

  // Null for zero bytes. When memory is short it releases what is cached, tries again, and then
  // throws OutOfMemory with its state intact.
  virtual void* allocate(Request request) = 0;
  // Any thread may free any block. Returns false, doing nothing, for another allocator's pointer.
  virtual bool deallocate(void* block) noexcept = 0;
  // The same, but the memory goes back to the device in place of being cached.
  virtual bool deallocate_directly(void* block) noexcept = 0;
  // The bytes that were requested; 0 for another allocator's pointer.
  virtual std::size_t size_of(void* block) noexcept = 0;
  // Changes a block's size, to above 0, and returns its address. Null if that would take a copy.
  virtual void* resize(void* block, std::size_t bytes) noexcept = 0;
  // Returns cached memory to the device, and says how many bytes that was.
  virtual std::size_t release() = 0;
  virtual AllocatorStats stats() = 0;
  virtual void reset_peak() = 0;
  // The peak is that since the last call. It and the peak of stats() do not affect each other.
  virtual LiveUsage take_usage() = 0;
};

}  // namespace memstow

#pragma once

#include <cstddef>
#include <cstdint>
#include <new>

namespace memstow {

// Every block is aligned to at least this.
inline constexpr std::size_t kMinAlignment = 64;

struct AllocatorStats {
  std::size_t live_bytes = 0;  // as requested, before any rounding
  std::size_t peak_live_bytes = 0;
  std::size_t reserved_bytes = 0;  // taken from the device, in use or not
  std::size_t peak_reserved_bytes = 0;
  std::uint64_t allocations = 0;
  std::uint64_t device_calls = 0;
  std::uint64_t page_moves = 0;
};

// What stood in the way of an allocation.
enum class Shortage { kNone, kLimit, kHeadroom, kDevice };

// Holds its message inline, since malloc may be failing too.
class OutOfMemory : public std::bad_alloc {
 public:
  OutOfMemory(Shortage cause, std::size_t requested_bytes, const AllocatorStats& stats,
              std::size_t limit_bytes);
  const char* what() const noexcept override { return message_; }

 private:
  char message_[512];
};

// Hands out blocks of one device's memory. Thread-safe.
class Allocator {
 public:
  virtual ~Allocator() = default;

  // Null for zero bytes. `alignment` is a power of two, at most 2 MiB. When memory is short it
  // releases what is cached, tries again, and then throws OutOfMemory with its state intact.
  virtual void* allocate(std::size_t bytes, std::size_t alignment = kMinAlignment) = 0;
  // Any thread may free any block. Returns false, doing nothing, for another allocator's pointer.
  virtual bool deallocate(void* block) noexcept = 0;
  // Returns cached memory to the device, and says how many bytes that was.
  virtual std::size_t release() = 0;
  virtual AllocatorStats stats() = 0;
  virtual void reset_peak() = 0;
};

}  // namespace memstow

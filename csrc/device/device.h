#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "device/streams.h"
#include "util/bytes.h"
#include "util/runs.h"

namespace memstow {

// Every block is aligned to at least this.
inline constexpr std::size_t kMinAlignment = 64;

// The unit in which memory is mapped, moved and counted.
inline constexpr std::size_t kPageBytes = 2 * MiB;

// From this size, a block is zeroed by dropping its memory instead of writing it, since such an
// array is often never filled. glibc's calloc has the same threshold.
inline constexpr std::size_t kLazyZeroBytes = 32 * MiB;

// A device's free and total memory.
struct MemoryInfo {
  std::size_t free_bytes;
  std::size_t total_bytes;

  // The memory to leave for the rest of the process: the interpreter, thread stacks, kernel
  // scratch.
  std::size_t safety_margin() const { return std::clamp(total_bytes / 16, 32 * MiB, 512 * MiB); }
  // What an allocator may still take, if `untouched_bytes` of what it holds still count as free.
  std::size_t headroom(std::size_t untouched_bytes) const {
    return subtract_or_zero(free_bytes, safety_margin() + untouched_bytes);
  }
};

// A range of virtual addresses whose pages are mapped and unmapped one by one. A Run here counts
// pages from base(). Not thread-safe. Destroying the range unmaps all of it.
class AddressRange {
 public:
  virtual ~AddressRange() = default;

  virtual std::uintptr_t base() const = 0;
  virtual std::size_t page_count() const = 0;

  // Puts fresh memory behind `pages`, in place of any that they had. On failure they have none.
  virtual bool map(Run pages, bool huge) noexcept = 0;
  virtual void unmap(Run pages) noexcept = 0;
  // Moves the memory of `from` to as many unmapped pages at `to`. The contents may be lost. `from`
  // always ends up without memory, and on failure so does `to`.
  virtual bool move(Run from, std::size_t to) noexcept = 0;

  // The rest mainly concerns host memory. The defaults suit a device that has only whole pages.

  // The unit of trim(), at least 4 KiB; kPageBytes where part of a page cannot be returned.
  virtual std::size_t trim_unit() const { return kPageBytes; }
  // Returns part of one page to the system. Touching that part brings memory back.
  virtual bool trim(std::size_t /*offset*/, std::size_t /*bytes*/) noexcept { return false; }
  // How many bytes of a mapped page are in physical memory.
  virtual std::size_t resident_bytes(std::size_t /*page*/) const noexcept { return kPageBytes; }
  virtual bool offers_huge_pages() const noexcept { return false; }

  // The most idle bytes that may stay mapped, so that the rest of the process has enough addresses.
  virtual std::size_t idle_allowance() const noexcept { return kUnlimited; }
  // Finishes the unmapping that move() or unmap() deferred.
  virtual void finish_unmapping() noexcept {}

  // Sets whether a forked child inherits these pages. The child must unmap() those that it did not
  // inherit.
  virtual bool set_inherited(Run /*pages*/, bool /*inherited*/) noexcept { return true; }
};

// The interface to one device's raw memory, on which all allocators are built. Thread-safe.
class Device {
 public:
  virtual ~Device() = default;

  // Whether this process can read and write its addresses.
  virtual bool is_host() const { return false; }
  // The alignment of all its blocks: a power of two, at most 1 KiB.
  virtual std::size_t alignment() const { return kMinAlignment; }
  // The device's streams, or null if it is synchronous.
  virtual Streams* streams() { return nullptr; }
  // Whether moving a page first waits for all of the device's work.
  virtual bool moving_waits() const { return false; }

  // Reserves `bytes` of addresses, or fewer where addresses are scarce. It takes no memory.
  virtual std::unique_ptr<AddressRange> reserve(std::size_t bytes) = 0;

  // Allocates a separate block, or returns null. `alignment` is a power of two, at most a page.
  virtual void* allocate(std::size_t bytes, std::size_t alignment, bool huge) noexcept = 0;
  virtual void deallocate(void* block, std::size_t bytes) noexcept = 0;
  // Resizes a block without copying it. The result may be at a new address, aligned to only 4 KiB.
  // Returns null, leaving the block as it was, if it cannot.
  virtual void* remap(void* /*block*/, std::size_t /*bytes*/, std::size_t /*new_bytes*/) noexcept {
    return nullptr;
  }
  // How many bytes of a block have never been written, and so still count as free in memory_info().
  virtual std::size_t untouched_bytes(void* /*block*/, std::size_t /*bytes*/) const noexcept {
    return 0;
  }
  // Whether allocate() gives zeros for this size.
  virtual bool starts_as_zeros(std::size_t /*bytes*/) const { return false; }
  // Fills a block with zeros. It is called only for host memory.
  virtual void zero(void* /*data*/, std::size_t /*bytes*/) noexcept {}

  // How much this process may still take, and may have in total. Zeros if the device cannot say.
  virtual MemoryInfo memory_info() const = 0;
  // Like memory_info(), but the answer may be cached for a moment where asking is slow.
  virtual MemoryInfo recent_memory_info() const { return memory_info(); }
  // The size of the hardware's memory, ignoring any limits.
  virtual std::size_t capacity_bytes() const = 0;
  // The advice to put in the error message when the device has refused an allocation.
  virtual const char* explain_refusal() const = 0;
};

}  // namespace memstow

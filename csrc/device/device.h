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

// From this size, zeroing drops the memory in place of writing it, since such an array is often
// never filled. glibc's calloc draws the same line.
inline constexpr std::size_t kLazyZeroBytes = 32 * MiB;

struct MemoryInfo {
  std::size_t free_bytes;
  std::size_t total_bytes;

  // Headroom left for the rest of the process: the interpreter, thread stacks, kernel scratch.
  std::size_t safety_margin() const { return std::clamp(total_bytes / 16, 32 * MiB, 512 * MiB); }
  std::size_t headroom(std::size_t untouched_bytes) const {
    return subtract_or_zero(free_bytes, safety_margin() + untouched_bytes);
  }
};

// Contiguous addresses whose pages get and lose memory one by one. Runs count pages from base().
// Not thread-safe. Destroying the range unmaps all of it.
class AddressRange {
 public:
  virtual ~AddressRange() = default;

  virtual std::uintptr_t base() const = 0;
  virtual std::size_t page_count() const = 0;

  // Puts fresh memory behind `pages`, in place of any that they had. On failure they have none.
  virtual bool map(Run pages, bool huge) noexcept = 0;
  virtual void unmap(Run pages) noexcept = 0;
  // Hands the memory of `from` to as many unmapped pages at `to`. Contents are not promised.
  // `from` always ends up without memory, and on failure so does `to`.
  virtual bool move(Run from, std::size_t to) noexcept = 0;

  // The rest is for main memory. What is given here suits a device that has only whole pages.

  // The unit of trim(), at least 4 KiB; kPageBytes where part of a page cannot be returned.
  virtual std::size_t trim_unit() const { return kPageBytes; }
  // Returns part of one page to the system. Touching that part brings memory back.
  virtual bool trim(std::size_t /*offset*/, std::size_t /*bytes*/) noexcept { return false; }
  // How much of a mapped page the system has really had to supply.
  virtual std::size_t resident_bytes(std::size_t /*page*/) const noexcept { return kPageBytes; }
  virtual bool offers_huge_pages() const noexcept { return false; }

  // The most idle memory that may stay mapped without starving other users of addresses.
  virtual std::size_t idle_allowance() const noexcept { return kUnlimited; }
  // Lets go of addresses that moves have vacated.
  virtual void tidy() noexcept {}

  // Whether a forked child gets these pages. The child must unmap() those that it did not get.
  virtual bool set_inherited(Run /*pages*/, bool /*inherited*/) noexcept { return true; }
};

// A source of memory. Thread-safe.
class Device {
 public:
  virtual ~Device() = default;

  // Whether this process can read and write its addresses.
  virtual bool is_host() const { return false; }
  // What all its blocks are aligned to: a power of two, at most 1 KiB.
  virtual std::size_t alignment() const { return kMinAlignment; }
  // Null if work is done by the time that it has been asked for.
  virtual Streams* streams() { return nullptr; }

  // A range of `bytes`, or fewer where addresses are scarce. It costs no memory.
  virtual std::unique_ptr<AddressRange> reserve(std::size_t bytes) = 0;

  // A block of its own, or null. `alignment` is a power of two, at most a page.
  virtual void* allocate(std::size_t bytes, std::size_t alignment, bool huge) noexcept = 0;
  virtual void deallocate(void* block, std::size_t bytes) noexcept = 0;
  // Resizes a block without copying it, perhaps to a place aligned to just 4 KiB. Null, with the
  // block as it was, if it cannot.
  virtual void* remap(void* /*block*/, std::size_t /*bytes*/, std::size_t /*new_bytes*/) noexcept {
    return nullptr;
  }
  // How much of a block the device has promised, and does not yet count as used.
  virtual std::size_t untouched_bytes(void* /*block*/, std::size_t /*bytes*/) const noexcept {
    return 0;
  }
  // Whether allocate() gives zeros for this size.
  virtual bool starts_as_zeros(std::size_t /*bytes*/) const { return false; }
  // Only the host is asked for zeros.
  virtual void zero(void* /*data*/, std::size_t /*bytes*/) noexcept {}

  // What this process may still take, and may have in all. Zeros if the device cannot say.
  virtual MemoryInfo memory_info() const = 0;
  // The same, but perhaps a moment old where asking is slow.
  virtual MemoryInfo recent_memory_info() const { return memory_info(); }
  // What the hardware has, whatever limits apply.
  virtual std::size_t capacity_bytes() const = 0;
  // What to tell a user whom it has refused.
  virtual const char* explain_refusal() const = 0;
};

}  // namespace memstow

#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "alloc/fork_aware.h"
#include "device/streams.h"

namespace memstow {

class DeviceAllocator;

// A block with shared owners.
using Memory = std::shared_ptr<void>;

// Lends reusable scratch memory. Each owner, such as a thread, has a few spaces, and each space
// grows to its largest request. A space is lent again only when no reference to it is left.
// Thread-safe.
class Workspaces {
 public:
  using Owner = const void*;

  explicit Workspaces(DeviceAllocator& allocator) : allocator_(allocator) {}

  // Lends at least `bytes`, or null for zero. An owner must always use the same stream. Throws
  // OutOfMemory.
  Memory lend(Owner owner, std::size_t bytes, Stream stream = kDefaultStream);
  // Drops an owner's spaces. Those that are on loan are freed when they come back.
  void retire(Owner owner) noexcept;
  // Frees every space that is not on loan, and returns whether there were any.
  bool drop_idle() noexcept;

 private:
  struct Space {
    Memory memory;
    std::size_t bytes;

    bool is_idle() const { return memory.use_count() == 1; }
  };
  using Spaces = std::vector<Space>;

  Memory take_idle(Owner owner, std::size_t bytes);
  Memory add(Owner owner, std::size_t bytes, Stream stream);

  DeviceAllocator& allocator_;
  ForkSafeMutex mutex_;  // never held while calling allocator_
  std::unordered_map<Owner, Spaces> spaces_;
};

}  // namespace memstow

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

// Scratch for each owner, such as a thread: a few spaces, each grown to its largest request. A
// space is lent again only when all that could reach it has let go. Thread-safe.
class Workspaces final : private ForkAware {
 public:
  using Owner = const void*;

  explicit Workspaces(DeviceAllocator& device_allocator) : device_allocator_(device_allocator) {
    watch_forks(*this);
  }
  ~Workspaces() { stop_watching_forks(*this); }

  // Null for zero bytes. Throws OutOfMemory. An owner keeps to one stream.
  Memory lend(Owner owner, std::size_t bytes, Stream stream = kDefaultStream);
  // Spaces that are out on loan are freed when they come back.
  void retire(Owner owner) noexcept;
  // Says whether there were any.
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

  void before_fork() noexcept override { mutex_.lock(); }
  void after_fork_in_parent() noexcept override { mutex_.unlock(); }
  void after_fork_in_child() noexcept override { mutex_.unlock(); }

  DeviceAllocator& device_allocator_;
  std::mutex mutex_;  // never held while calling the device allocator
  std::unordered_map<Owner, Spaces> spaces_;
};

}  // namespace memstow

#include "manager/workspace.h"

#include <algorithm>

#include "manager/device_allocator.h"

namespace memstow {
namespace {

// The most spaces that one owner keeps. Beyond this, borrowers are holding on to their scratch, so
// the oldest spaces are left to them.
constexpr std::size_t kMaxSpaces = 16;

}  // namespace

Memory Workspaces::lend(Owner owner, std::size_t bytes, Stream stream) {
  if (bytes == 0) return nullptr;
  Meter& meter = allocator_.meter();
  if (meter.is_running()) meter.admit(bytes);
  Memory space = take_idle(owner, bytes);
  if (space) allocator_.wait_for_other_streams(space.get(), stream);
  if (!space) space = add(owner, bytes, stream);
  // Observers see each loan as a block of the size asked for, whether or not the space had to grow.
  LeakWatch& leaks = allocator_.leak_watch();
  if (!meter.is_running() && !leaks.is_running()) return space;
  void* const data = space.get();
  meter.count_allocation(data, bytes);
  leaks.count_allocation(data, bytes, Source::kWorkspace);
  return Memory(data, [&meter, &leaks, space](void* block) mutable {
    meter.count_free(block);
    leaks.count_free(block);
    space.reset();
  });
}

// Returns the smallest idle space that fits. If none does, it frees the largest idle one, which the
// caller will replace, and returns null.
Memory Workspaces::take_idle(Owner owner, std::size_t bytes) {
  Memory outgrown;
  const std::lock_guard lock(mutex_);
  Spaces& spaces = spaces_[owner];
  auto best = spaces.end();
  const auto rank = [&](const Space& space) {
    return std::pair(space.bytes < bytes, space.bytes < bytes ? ~space.bytes : space.bytes);
  };
  for (auto space = spaces.begin(); space != spaces.end(); ++space) {
    if (space->is_idle() && (best == spaces.end() || rank(*space) < rank(*best))) best = space;
  }
  if (best == spaces.end()) return nullptr;
  if (best->bytes >= bytes) {
    // Making and dropping a copy synchronizes with the last borrower's thread. Reading use_count()
    // does not.
    static_cast<void>(Memory(best->memory));
    return best->memory;
  }
  outgrown = std::move(best->memory);
  spaces.erase(best);
  return nullptr;
}

Memory Workspaces::add(Owner owner, std::size_t bytes, Stream stream) {
  const Memory fresh = allocator_.allocate_untracked(bytes, stream);
  Memory disowned;
  const std::lock_guard lock(mutex_);
  Spaces& spaces = spaces_[owner];
  spaces.push_back({fresh, bytes});
  if (spaces.size() > kMaxSpaces) {
    disowned = std::move(spaces.front().memory);
    spaces.erase(spaces.begin());
  }
  return fresh;
}

void Workspaces::retire(Owner owner) noexcept {
  decltype(spaces_)::node_type retired;
  const std::lock_guard lock(mutex_);
  retired = spaces_.extract(owner);
}

// Drops one space at a time, so that nothing is allocated and no space is freed under the lock.
bool Workspaces::drop_idle() noexcept {
  for (bool has_dropped = false;; has_dropped = true) {
    Memory idle;
    const std::lock_guard lock(mutex_);
    for (auto& [owner, spaces] : spaces_) {
      const auto found = std::ranges::find_if(spaces, &Space::is_idle);
      if (found == spaces.end()) continue;
      idle = std::move(found->memory);
      spaces.erase(found);
      break;
    }
    if (!idle) return has_dropped;
  }
}

}  // namespace memstow

#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "alloc/fork_aware.h"
#include "alloc/slow_path_flag.h"
#include "step/origins.h"

namespace memstow {

// The library or API through which a block was allocated.
enum class Source : std::uint8_t { kTorch, kNumpy, kCupy, kDirect, kWorkspace };

// Finds leaks by recording every block that any thread allocates while a check is open. Checks may
// overlap.
class LeakWatch {
 public:
  struct Survivor {
    std::size_t bytes;
    Source source;
    std::string origin;
  };

  struct Record {
    std::uint64_t moment;
    std::size_t bytes;
    std::uint32_t origin;
    Source source;
  };
  using SuspendedRecord = std::optional<Record>;

  explicit LeakWatch(SlowPathCount& slow_path_count) : running_(slow_path_count) {}

  // Opens a check, and returns its starting moment for survivors_since(). Each open() needs a
  // close().
  std::uint64_t open(step::OriginReader read_origin);
  void close() noexcept;
  // The live blocks allocated since `moment`, oldest first. Throws std::bad_alloc if a block could
  // not be recorded, so that no leak is missed.
  std::vector<Survivor> survivors_since(std::uint64_t moment);

  bool is_running() const { return running_.is_on(); }
  void count_allocation(void* block, std::size_t bytes, Source source) noexcept;
  void count_free(void* block) noexcept;
  // These carry a block's record across a resize, which may change its address.
  SuspendedRecord suspend(void* block) noexcept;
  void resume(SuspendedRecord record, void* block, std::size_t bytes) noexcept;

 private:
  SlowPathFlag running_;
  std::atomic<step::OriginReader> read_origin_ = nullptr;
  std::atomic<bool> has_lost_record_ = false;
  ForkSafeMutex mutex_;
  int open_checks_ = 0;
  std::uint64_t now_ = 0;
  std::unordered_map<void*, Record> live_;
  step::Origins origins_;
};

}  // namespace memstow

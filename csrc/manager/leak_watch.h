#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "alloc/detour.h"
#include "alloc/fork_aware.h"
#include "step/origins.h"

namespace memstow {

// Who asked for a block.
enum class Source : std::uint8_t { kTorch, kNumpy, kCupy, kDirect, kWorkspace };

// Remembers every block that any thread makes while a check is open. Checks may overlap.
class LeakWatch final : private ForkAware {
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
  using Ticket = std::optional<Record>;

  explicit LeakWatch(DetourCount& detours) : running_(detours) { watch_forks(*this); }
  ~LeakWatch() { stop_watching_forks(*this); }

  // Returns the moment, for survivors_since(). Each open() needs a close().
  std::uint64_t open(step::OriginReader read_origin);
  void close() noexcept;
  // Oldest first. Throws std::bad_alloc if a block went unrecorded, rather than miss a leak.
  std::vector<Survivor> survivors_since(std::uint64_t moment);

  bool is_running() const { return running_.is_on(); }
  void count_allocation(void* block, std::size_t bytes, Source source) noexcept;
  void count_free(void* block) noexcept;
  // Around a resize, which may give the block another address.
  Ticket suspend(void* block) noexcept;
  void resume(Ticket ticket, void* block, std::size_t bytes) noexcept;

 private:
  void before_fork() noexcept override { mutex_.lock(); }
  void after_fork_in_parent() noexcept override { mutex_.unlock(); }
  void after_fork_in_child() noexcept override { mutex_.unlock(); }

  Detour running_;
  std::atomic<step::OriginReader> read_origin_ = nullptr;
  std::atomic<bool> has_lost_record_ = false;
  std::mutex mutex_;
  int open_checks_ = 0;
  std::uint64_t now_ = 0;
  std::unordered_map<void*, Record> live_;
  step::Origins origins_;
};

}  // namespace memstow

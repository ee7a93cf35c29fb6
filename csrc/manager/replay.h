#pragma once

#include <optional>
#include <span>
#include <vector>

#include "alloc/pool/pool.h"

namespace memstow {

// A trace's allocations and frees in order of time, to be run through allocators.
class Replay {
 public:
  using Numbers = std::span<const std::int64_t>;

  struct Outcome {
    AllocatorStats stats;
    std::optional<std::size_t> refused_buffer;  // where the run ended, out of memory
  };

  // Buffer i lives from lowers[i] up to, but not including, uppers[i].
  Replay(Numbers sizes, Numbers lowers, Numbers uppers);

  // Stops counting at kUnlimited.
  std::size_t peak_live_bytes() const { return peak_live_bytes_; }
  // On a new simulated device. Several may run at once.
  Outcome run(Kind kind, const PoolSettings& settings, std::size_t capacity_bytes,
              std::size_t alignment) const;
  // Ends every run soon, with an outcome that means nothing.
  void abandon() { is_abandoned_ = true; }

 private:
  struct Event {
    std::size_t bytes;  // 0 for a free
    std::size_t buffer;
  };

  Outcome run_on(Allocator& allocator, std::size_t alignment) const;

  std::vector<Event> events_;
  std::atomic<bool> is_abandoned_ = false;
  std::size_t buffer_count_;
  std::size_t peak_live_bytes_ = 0;
};

}  // namespace memstow

#pragma once

#include <optional>
#include <span>
#include <vector>

#include "alloc/pool/pool.h"
#include "device/simulated_device.h"

namespace memstow {

// Runs a trace's allocations and frees through an allocator, to see how much memory it would
// reserve.
class Replay {
 public:
  using Numbers = std::span<const std::int64_t>;

  struct Outcome {
    AllocatorStats stats;
    std::optional<std::size_t> refused_buffer;  // where the run ended, out of memory
    SimulatedDevice::GpuCost gpu_cost;
  };

  // Buffer i lives from lowers[i] up to, but not including, uppers[i].
  Replay(Numbers sizes, Numbers lowers, Numbers uppers);

  // The trace's own peak. It is kUnlimited if the sum overflows.
  std::size_t peak_live_bytes() const { return peak_live_bytes_; }
  // Replays the trace on a new simulated device. Several runs may be under way at once.
  Outcome run(Kind kind, const PoolSettings& settings, std::size_t capacity_bytes,
              std::size_t alignment, bool moving_waits) const;
  // Makes every run stop early. Their outcomes are then meaningless.
  void abandon() { is_abandoned_ = true; }

 private:
  struct Event {
    std::size_t bytes;  // 0 for a free
    std::size_t buffer;
  };

  Outcome run_on(Allocator& allocator, SimulatedDevice& device, std::size_t alignment) const;

  std::vector<Event> events_;
  std::atomic<bool> is_abandoned_ = false;
  std::size_t buffer_count_;
  std::size_t peak_live_bytes_ = 0;
};

}  // namespace memstow

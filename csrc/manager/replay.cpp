#include "manager/replay.h"

#include <stdexcept>

#include "alloc/heap/heap.h"

namespace memstow {

Replay::Replay(Numbers sizes, Numbers lowers, Numbers uppers) : buffer_count_(sizes.size()) {
  if (lowers.size() != sizes.size() || uppers.size() != sizes.size()) {
    throw std::invalid_argument("the columns differ in length");
  }
  std::vector<std::pair<std::int64_t, std::size_t>> births, deaths;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] < 0 || lowers[i] >= uppers[i]) throw std::invalid_argument("a buffer is invalid");
    if (sizes[i] == 0) continue;
    births.emplace_back(lowers[i], i);
    deaths.emplace_back(uppers[i], i);
  }
  if (!std::ranges::is_sorted(births)) std::ranges::sort(births);
  std::ranges::sort(deaths);
  // Frees after the last allocation are left out. They change no peak, and most never happened in
  // the real run.
  events_.reserve(2 * births.size());
  std::size_t live_bytes = 0;
  auto death = deaths.begin();
  for (const auto& [time, buffer] : births) {
    for (; death->first <= time; ++death) {
      events_.push_back({0, death->second});
      live_bytes -= static_cast<std::size_t>(sizes[death->second]);
    }
    events_.push_back({static_cast<std::size_t>(sizes[buffer]), buffer});
    const bool overflows = __builtin_add_overflow(live_bytes, events_.back().bytes, &live_bytes);
    peak_live_bytes_ = overflows ? kUnlimited : std::max(peak_live_bytes_, live_bytes);
  }
}

Replay::Outcome Replay::run(Kind kind, const PoolSettings& settings, std::size_t capacity_bytes,
                            std::size_t alignment, bool moving_waits) const {
  SimulatedDevice device(capacity_bytes, moving_waits);
  if (kind == Kind::kHeap) return run_on(*std::make_unique<Heap>(device), device, alignment);
  Pool pool(device, kind);
  pool.configure(settings);
  return run_on(pool, device, alignment);
}

Replay::Outcome Replay::run_on(Allocator& allocator, SimulatedDevice& device,
                               std::size_t alignment) const {
  std::vector<void*> blocks(buffer_count_);
  for (const auto& [bytes, buffer] : events_) {
    if (is_abandoned_) break;
    if (bytes == 0) {
      device.note_free();
      allocator.deallocate(blocks[buffer]);
      continue;
    }
    try {
      blocks[buffer] = allocator.allocate({bytes, alignment, Use::kDense});
    } catch (const OutOfMemory&) {
      return {allocator.stats(), buffer, device.gpu_cost()};
    }
  }
  return {allocator.stats(), std::nullopt, device.gpu_cost()};
}

}  // namespace memstow

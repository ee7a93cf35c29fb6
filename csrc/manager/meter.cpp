#include "manager/meter.h"

#include <algorithm>

namespace memstow {

Meter::Id Meter::start(const Options& options) {
  const std::lock_guard lock(mutex_);
  open_.push_back({++last_id_, options});
  hide_outer(open_.back(), 1);
  running_.set(true);
  return last_id_;
}

Meter::Reading Meter::stop(Id id) noexcept {
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find(open_, id, &Measurement::id);
  if (found == open_.end()) return {};
  const Reading reading = found->reading;
  hide_outer(*found, -1);
  open_.erase(found);
  running_.set(!open_.empty());
  return reading;
}

// If `inner` is private, pauses (+1) or resumes (-1) the measurements that enclose it on its
// thread.
void Meter::hide_outer(const Measurement& inner, int change) {
  for (Measurement& outer : open_) {
    if (inner.options.is_private && outer.owner == inner.owner && outer.id < inner.id) {
      outer.hidden_by += change;
    }
  }
}

void Meter::admit(std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  const std::thread::id thread = std::this_thread::get_id();
  for (Measurement& each : open_) {
    if (each.options.cap_bytes == kUnlimited || !each.counts(thread)) continue;
    const auto known = each.threads.find(thread);
    const Usage usage = known == each.threads.end() ? Usage{} : known->second;
    const std::size_t growth = subtract_or_zero(bytes, usage.peak - usage.live);
    if (growth <= subtract_or_zero(each.options.cap_bytes, each.reading.peak_bytes)) continue;
    each.reading.wanted_bytes = each.reading.peak_bytes + std::min(growth, kUnlimited / 2);
    throw OutOfMemory(bytes, each.options.cap_bytes);
  }
}

void Meter::count_allocation(void* block, std::size_t bytes) noexcept {
  const std::lock_guard lock(mutex_);
  const std::thread::id thread = std::this_thread::get_id();
  for (Measurement& each : open_) {
    if (!each.counts(thread)) continue;
    try {
      Usage& usage = each.threads[thread];
      each.blocks[block] = {&usage, bytes};
      usage.live += bytes;
      each.reading.peak_bytes += subtract_or_zero(usage.live, usage.peak);
      usage.peak = std::max(usage.peak, usage.live);
    } catch (const std::bad_alloc&) {
      // Counted as never freed, which errs on the safe side.
      each.reading.peak_bytes += bytes;
    }
  }
}

void Meter::count_free(void* block) noexcept {
  const std::lock_guard lock(mutex_);
  for (Measurement& each : open_) {
    if (const auto entry = each.blocks.extract(block)) {
      const auto [usage, bytes] = entry.mapped();
      usage->live -= bytes;
    }
  }
}

// Ends every measurement. Nothing in the child would stop them, so a cap would apply there for
// ever.
void Meter::after_fork_in_child() noexcept {
  open_.clear();
  running_.set(false);
  mutex_.unlock();
}

}  // namespace memstow

#include "hooks/meter.h"

#include <algorithm>

namespace memstow {

void Meter::start(bool (*is_bystander)()) {
  const std::lock_guard lock(mutex_);
  blocks_.clear();
  threads_.clear();
  owner_ = std::this_thread::get_id();
  is_bystander_ = is_bystander;
  running_ = true;
}

std::size_t Meter::stop() {
  const std::lock_guard lock(mutex_);
  running_ = false;
  std::size_t total = 0;
  for (const auto& [thread, usage] : threads_) total += usage.peak;
  return total;
}

void Meter::count_allocation(void* block, std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  const std::thread::id thread = std::this_thread::get_id();
  if (!is_running() || (thread != owner_ && is_bystander_())) return;
  Usage& usage = threads_[thread];
  blocks_[block] = {&usage, bytes};
  usage.live += bytes;
  usage.peak = std::max(usage.peak, usage.live);
}

void Meter::count_free(void* block) noexcept {
  const std::lock_guard lock(mutex_);
  if (const auto entry = blocks_.extract(block)) {
    const auto [usage, bytes] = entry.mapped();
    usage->live -= bytes;
  }
}

void Meter::after_fork_in_child() noexcept {
  running_ = false;
  mutex_.unlock();
}

}  // namespace memstow

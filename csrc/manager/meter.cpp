#include "manager/meter.h"

#include <algorithm>
#include <utility>

namespace memstow {

void Meter::start(bool (*is_bystander)()) {
  const std::lock_guard lock(mutex_);
  blocks_.clear();
  threads_.clear();
  owner_ = std::this_thread::get_id();
  is_bystander_ = is_bystander;
  running_.set(true);
}

std::size_t Meter::stop() {
  const std::lock_guard lock(mutex_);
  running_.set(false);
  std::size_t total = std::exchange(untracked_bytes_, 0);
  for (const auto& [thread, usage] : threads_) total += usage.peak;
  return total;
}

void Meter::count_allocation(void* block, std::size_t bytes) noexcept try {
  const std::lock_guard lock(mutex_);
  const std::thread::id thread = std::this_thread::get_id();
  if (!is_running() || (thread != owner_ && is_bystander_())) return;
  Usage& usage = threads_[thread];
  blocks_[block] = {&usage, bytes};
  usage.live += bytes;
  usage.peak = std::max(usage.peak, usage.live);
} catch (const std::bad_alloc&) {
  // Counted as never freed, which errs on the safe side.
  const std::lock_guard lock(mutex_);
  untracked_bytes_ += bytes;
}

void Meter::count_free(void* block) noexcept {
  const std::lock_guard lock(mutex_);
  if (const auto entry = blocks_.extract(block)) {
    const auto [usage, bytes] = entry.mapped();
    usage->live -= bytes;
  }
}

void Meter::after_fork_in_child() noexcept {
  running_.set(false);
  mutex_.unlock();
}

}  // namespace memstow

#include "alloc/heap.h"

#include <stdexcept>
#include <system_error>
#include <thread>

namespace memstow {
namespace {

using namespace std::chrono_literals;

// Holes cost addresses alone, so there are many more addresses than memory.
std::size_t wanted_address_bytes(const Device& device) {
  return 16 * std::max(device.capacity_bytes(), 4 * GiB);
}

std::size_t eighths(const PagePool& pool, std::size_t count) {
  return round_down(pool.address_bytes() / 8, kPageBytes) * count;
}

}  // namespace

Heap::Heap(Device& device)
    : pool_(device, wanted_address_bytes(device)),
      slabs_(pool_, eighths(pool_, 1)),
      medium_(pool_, {eighths(pool_, 1), eighths(pool_, 2)}, kMinAlignment),
      large_(pool_, {eighths(pool_, 2), eighths(pool_, 7)}, kMinAlignment),
      arena_start_(eighths(pool_, 7)),
      arena_(pool_, {arena_start_, eighths(pool_, 8)}, kMinAlignment),
      base_(pool_.base()) {
  if (const int error = pthread_key_create(&cache_key_, &Heap::on_thread_exit)) {
    throw std::system_error(error, std::generic_category(), "cannot create a thread key");
  }
  watch_forks(*this);
}

Heap::~Heap() {
  stop_watching_forks(*this);
  ticker_.reset();
  pthread_key_delete(cache_key_);
  while (caches_.front()) retire(caches_.front());
}

void Heap::configure(const HeapSettings& settings) {
  const std::lock_guard lock(mutex_);
  const bool page_kind_changed = settings.pages.huge_pages != pool_.policy().huge_pages;
  pool_.set_policy(settings.pages);
  if (page_kind_changed || pool_.reserved_bytes() > settings.pages.limit_bytes) release_all();
  idle_time_ = settings.idle_time;
  if (ticker_) ticker_->tick_now();
  if (pool_.reserved_bytes() > 0) start_ticker();
}

void* Heap::allocate_slowly(std::size_t bytes, std::size_t alignment) {
  if (!std::has_single_bit(alignment) || alignment > kPageBytes) {
    throw std::invalid_argument("alignment must be a power of two, at most 2 MiB");
  }
  if (bytes == 0) return nullptr;
  const std::lock_guard lock(mutex_);
  ThreadCache* cache = enter();
  void* data = nullptr;
  if (place(bytes, alignment, cache, data) == Shortage::kNone) return data;
  release_all();
  const Shortage shortage = place(bytes, alignment, cache, data);
  if (shortage == Shortage::kNone) return data;
  release_all();
  throw OutOfMemory(shortage, bytes, gather_stats(), pool_.effective_limit());
}

Shortage Heap::place(std::size_t bytes, std::size_t alignment, ThreadCache* cache,
                     void*& data) noexcept {
  if (bytes >= kSmallLimit || alignment > kMinAlignment) {
    const auto [shortage, offset] = (bytes < kPageBytes ? medium_ : large_).take(bytes, alignment);
    if (shortage != Shortage::kNone) return shortage;
    tally_.count_allocation(bytes);
    data = reinterpret_cast<void*>(base_ + offset);
    return shortage;
  }
  const std::size_t size_class = size_class_of(bytes);
  if (!slabs_.has_room(size_class)) {
    const Shortage shortage = slabs_.add_slab(size_class);
    if (shortage != Shortage::kNone) return shortage;
  }
  data = hand_out(slabs_.take(size_class), bytes, tally_);
  for (std::size_t fetched = 1; cache && fetched < ThreadCache::batch_size(size_class) &&
                                cache->has_room(size_class) && slabs_.has_room(size_class);
       ++fetched) {
    cache->push(size_class, slabs_.take(size_class));
  }
  return Shortage::kNone;
}

std::size_t Heap::open_arena() {
  const std::lock_guard lock(mutex_);
  pool_.begin_steady_spell();
  const std::size_t clear = round_up(arena_.top() - arena_start_, kPageBytes);
  return clear < eighths(pool_, 1) / 2 ? clear : 0;
}

void Heap::close_arena() {
  const std::lock_guard lock(mutex_);
  pool_.end_steady_spell();
}

void* Heap::allocate_in_arena(std::size_t offset, std::size_t bytes) noexcept {
  const std::lock_guard lock(mutex_);
  enter();
  const auto [shortage, place] = arena_.take_at(arena_start_ + offset, bytes);
  if (shortage != Shortage::kNone) return nullptr;
  tally_.count_allocation(bytes);
  return reinterpret_cast<void*>(base_ + place);
}

void Heap::deallocate_small_slowly(SmallBlock block, std::size_t size_class) noexcept {
  const std::lock_guard lock(mutex_);
  ThreadCache* cache = enter();
  tally_.count_free(*block.requested_bytes);
  if (!cache) return slabs_.give_back(block.data);
  if (!cache->has_room(size_class)) shed(*cache, size_class, (cache->count(size_class) + 1) / 2);
  // Still full, so other classes hold the space.
  for (std::size_t other = kClassCount; !cache->has_room(size_class) && other-- > 0;) {
    shed(*cache, other, cache->count(other));
  }
  cache->push(size_class, block);
}

bool Heap::deallocate_extent(void* data) noexcept {
  const std::size_t offset = reinterpret_cast<std::uintptr_t>(data) - base_;
  Zone& zone = medium_.covers(offset) ? medium_ : arena_.covers(offset) ? arena_ : large_;
  if (!zone.covers(offset)) return data == nullptr;
  const std::lock_guard lock(mutex_);
  enter();
  const std::size_t bytes = zone.give_back(offset);
  tally_.count_free(bytes);
  return bytes > 0;
}

// Brings the counters up to date with this thread, and returns its cache if it can have one.
ThreadCache* Heap::enter() noexcept {
  start_ticker();
  ThreadCache* cache = own_cache();
  if (cache) {
    tally_.append(std::exchange(cache->tally, {}));
    return cache;
  }
  std::unique_ptr<ThreadCache> made(new (std::nothrow) ThreadCache(*this));
  if (!made || pthread_setspecific(cache_key_, made.get()) != 0) return nullptr;
  caches_.push_back(made.get());
  return made.release();
}

// Until they thaw, other threads take the slow path, and so wait for the lock.
void Heap::freeze_caches() noexcept {
  frozen_.store(true, std::memory_order_relaxed);
  fence_.heavy();
  for (ThreadCache* cache = caches_.front(); cache; cache = cache->next) {
    while (cache->busy.load(std::memory_order_acquire)) std::this_thread::yield();
  }
}

void Heap::on_thread_exit(void* value) {
  auto* cache = static_cast<ThreadCache*>(value);
  Heap& heap = cache->heap;
  const std::lock_guard lock(heap.mutex_);
  heap.retire(cache);
}

void Heap::shed(ThreadCache& cache, std::size_t size_class, std::size_t count) noexcept {
  cache.shed(size_class, count, [&](void* data) { slabs_.give_back(data); });
}

void Heap::drain(ThreadCache& cache) noexcept {
  tally_.append(std::exchange(cache.tally, {}));
  for (std::size_t i = 0; i < kClassCount; ++i) shed(cache, i, cache.count(i));
}

void Heap::retire(ThreadCache* cache) noexcept {
  drain(*cache);
  caches_.remove(cache);
  delete cache;
}

std::size_t Heap::release() {
  const std::lock_guard lock(mutex_);
  const std::size_t before = pool_.reserved_bytes();
  release_all();
  return before - pool_.reserved_bytes();
}

void Heap::release_all() noexcept {
  freeze_caches();
  for (ThreadCache* cache = caches_.front(); cache; cache = cache->next) drain(*cache);
  thaw_caches();
  slabs_.drop_empty_slabs();
  pool_.release_idle();
  slabs_.trim();
  medium_.trim();
  large_.trim();
  arena_.trim();
}

AllocatorStats Heap::stats() {
  const std::lock_guard lock(mutex_);
  return gather_stats();
}

AllocatorStats Heap::gather_stats() {
  freeze_caches();
  for (ThreadCache* cache = caches_.front(); cache; cache = cache->next) {
    tally_.append(std::exchange(cache->tally, {}));
  }
  thaw_caches();
  AllocatorStats stats;
  stats.live_bytes = static_cast<std::size_t>(tally_.live_bytes);
  stats.peak_live_bytes = static_cast<std::size_t>(tally_.peak_live_bytes);
  stats.allocations = tally_.allocations;
  pool_.add_stats(stats);
  return stats;
}

void Heap::reset_peak() {
  const std::lock_guard lock(mutex_);
  gather_stats();
  tally_.peak_live_bytes = tally_.live_bytes;
  pool_.reset_peak();
}

void Heap::start_ticker() noexcept {
  if (ticker_ || !idle_time_) return;
  try {
    ticker_ = std::make_unique<Ticker>(mutex_, [this] { return release_what_is_due(); });
  } catch (const std::exception&) {
    // The process is short of threads or memory. The next slow path tries again.
  }
}

// Returns how long to wait before the next look.
Clock::duration Heap::release_what_is_due() {
  if (!idle_time_) return 1h;
  const Clock::time_point now = Clock::now();
  pool_.release_idle(now - *idle_time_);
  const AllocatorStats stats = gather_stats();
  const std::pair activity{stats.allocations, stats.live_bytes};
  if (std::exchange(last_activity_, activity) != activity) {
    quiet_since_ = now;
  } else if (quiet_since_ && now - *quiet_since_ >= *idle_time_) {
    // The whole heap is at rest, so its caches and holes can go too.
    release_all();
    quiet_since_.reset();
  }
  return std::clamp<Clock::duration>(*idle_time_ / 8, 10ms, 10s);
}

void Heap::before_fork() noexcept {
  mutex_.lock();
  freeze_caches();
  pool_.before_fork();
}

void Heap::after_fork_in_parent() noexcept {
  pool_.after_fork_in_parent();
  thaw_caches();
  mutex_.unlock();
}

void Heap::after_fork_in_child() noexcept {
  pool_.after_fork_in_child();
  for (ThreadCache *cache = caches_.front(), *next = nullptr; cache; cache = next) {
    next = cache->next;
    if (cache != own_cache()) retire(cache);
  }
  thaw_caches();
  // Its thread did not come along, so it can be neither joined nor destroyed.
  static_cast<void>(ticker_.release());
  mutex_.unlock();
}

}  // namespace memstow

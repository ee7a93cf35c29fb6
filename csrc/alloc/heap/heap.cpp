#include "alloc/heap/heap.h"

#include <stdexcept>
#include <system_error>
#include <thread>

#include "device/host_memory.h"

namespace memstow {
namespace {

// The heap's addresses are divided into equal sections. The arena has those from the eighth on. It
// has more on a device with streams, since each stream needs addresses of its own.
constexpr std::size_t kArenaSection = 7, kLanesASection = 2;
std::size_t section_count(Device& device) {
  const std::size_t further_lanes = device.streams() ? Heap::kArenaLanes - 1 : 0;
  return kArenaSection + 1 + round_up(further_lanes, kLanesASection) / kLanesASection;
}

// The size of the heap's address range. Holes between blocks use up addresses but no memory, so
// each section is twice the device's capacity.
std::size_t wanted_address_bytes(Device& device) {
  return 2 * section_count(device) * std::clamp(device.capacity_bytes(), 4 * GiB, kUnlimited / 32);
}

}  // namespace

Heap::Heap(Device& device)
    : device_(device),
      alignment_(device.alignment()),
      pool_(device, wanted_address_bytes(device)),
      section_bytes_(round_down(pool_.address_bytes() / section_count(device), kPageBytes)),
      slabs_(pool_, section_bytes_),
      medium_(pool_, {section_bytes_, 2 * section_bytes_}, alignment_),
      large_(pool_, {2 * section_bytes_, kArenaSection * section_bytes_}, alignment_),
      arena_end_(section_count(device) * section_bytes_),
      arena_(pool_, {kArenaSection * section_bytes_, arena_end_}, alignment_),
      base_(pool_.base()) {
  if (const int error = pthread_key_create(&cache_key_, &Heap::on_thread_exit)) {
    throw std::system_error(error, std::generic_category(), "cannot create a thread key");
  }
  needs_full_fence_.set(!fence_.has_membarrier());
  watch_forks(*this);
}

Heap::~Heap() {
  stop_watching_forks(*this);
  ticker_.reset();
  pthread_key_delete(cache_key_);
  while (caches_.front()) destroy_cache(caches_.front());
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

void* Heap::allocate(Request request) {
  ThreadCache* const cache = suits_slabs(request) ? own_cache() : nullptr;
  void* const data =
      cache ? take_cached<false>(*cache, class_for(request), request.bytes) : nullptr;
  if (!data) return allocate_slowly(request);
  if (request.zeroed) device_.zero(data, request.bytes);
  return data;
}

bool Heap::deallocate(void* data) noexcept {
  const Slabs::Unit* const unit = slabs_.find(data);
  if (!unit) return deallocate_extent(data);
  ThreadCache* const cache = own_cache();
  if (!cache || !put_cached<false>(*cache, *unit, data)) {
    deallocate_small_slowly(unit->block_at(data), unit->size_class);
  }
  return true;
}

void* Heap::allocate_slowly(Request request) {
  request.check();
  if (request.bytes == 0) return nullptr;
  std::unique_lock lock(mutex_);
  ThreadCache* cache = prepare_thread();
  void* data = nullptr;
  Shortage shortage = place(request, cache, data);
  if (shortage != Shortage::kNone) {
    release_all();
    shortage = place(request, cache, data);
  }
  if (shortage == Shortage::kNone) return zero_if_requested(request, data, std::move(lock));
  release_all();
  throw OutOfMemory(shortage, request.bytes, gather_stats(), pool_.effective_limit(), device_);
}

// Zeroes a new block if the request asks for that. It unlocks first, so that others need not wait.
void* Heap::zero_if_requested(Request request, void* data,
                              std::unique_lock<std::mutex> lock) noexcept {
  if (!request.zeroed) return data;
  const Run block{offset_of(data), offset_of(data) + request.bytes};
  const Run clean = is_small(data) ? Run{block.first, block.first} : pool_.prepare_zeroing(block);
  lock.unlock();
  device_.zero(data, clean.first - block.first);
  device_.zero(reinterpret_cast<void*>(base_ + clean.end), block.end - clean.end);
  return data;
}

// Allocates from a zone or a slab. For a small block it also refills the thread's cache.
Shortage Heap::place(Request request, ThreadCache* cache, void*& data) noexcept {
  const std::size_t bytes = request.bytes;
  if (!suits_slabs(request)) {
    sweep_slabs(cache, bytes);
    const auto [shortage, offset] = zone_for(bytes).take(request);
    if (shortage != Shortage::kNone) return shortage;
    const Run lent = request.use == Use::kInFile ? whole_system_pages({offset, offset + bytes})
                                                 : Run{offset, offset};
    if (!lent.empty()) pool_.lend(lent), has_lent_ = true;
    tally_.count_allocation(bytes - lent.size());
    data = reinterpret_cast<void*>(base_ + offset);
    return shortage;
  }
  const std::size_t size_class = class_for(request);
  // While the caches are frozen, a thread comes here even if its cache has a block. Fetching more
  // would make the cache grow each time that someone reads the counters.
  if (cache && !cache->is_empty(size_class)) {
    data = hand_out(cache->pop(size_class), bytes, tally_);
    return Shortage::kNone;
  }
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

// Before the heap grows for a block, frees the pages that the last few slabs of a burst keep.
void Heap::sweep_slabs(ThreadCache* cache, std::size_t wanted_bytes) noexcept {
  if (!slabs_.has_shrunk() || pool_.idle_bytes() >= wanted_bytes + kPageBytes) return;
  if (cache) flush_all(*cache);
  slabs_.drop_empty_slabs();
}

void Heap::open_arena() {
  const std::lock_guard lock(mutex_);
  arena_opened_at_ = Clock::now();
  const std::size_t start = arena_end_ - section_bytes_;
  const std::size_t clear = round_up(subtract_or_zero(arena_.top(), start), kPageBytes);
  arena_clearance_ = clear < section_bytes_ / 2 ? clear : 0;
}

// The first lane that asks gets the last section. The next few get as many addresses as the device
// has memory, since any of them may be the busiest. Any further lane gets nothing.
Run Heap::arena_part(Lane lane) noexcept {
  const Run last{arena_end_ - section_bytes_ + arena_clearance_, arena_end_};
  if (!device_.streams()) return last;
  const auto own = std::ranges::find_if(arena_lanes_,
                                        [&](Lane each) { return each == lane || each == kNoLane; });
  if (own == arena_lanes_.end()) return {arena_end_, arena_end_};
  *own = lane;
  const auto index = static_cast<std::size_t>(own - arena_lanes_.begin());
  if (index == 0) return last;
  const std::size_t share = round_down(section_bytes_ / kLanesASection, kPageBytes);
  const std::size_t start = kArenaSection * section_bytes_ + (index - 1) * share;
  return {start, start + share};
}

void Heap::close_arena() {
  const std::lock_guard lock(mutex_);
  pool_.end_steady_state();
}

void* Heap::allocate_in_arena(std::size_t offset, Request request) noexcept {
  std::unique_lock lock(mutex_);
  sweep_slabs(prepare_thread(), request.bytes);
  // The steady state begins here and not in open_arena(), because a step may have no plan yet.
  pool_.begin_steady_state(arena_opened_at_);
  const Run part = arena_part(request.lane);
  if (offset > part.size() || request.bytes > part.size() - offset) return nullptr;
  const auto [shortage, place] = arena_.take_at(part.first + offset, request.bytes);
  if (shortage != Shortage::kNone) return nullptr;
  tally_.count_allocation(request.bytes);
  return zero_if_requested(request, reinterpret_cast<void*>(base_ + place), std::move(lock));
}

bool Heap::is_partly_unwritten(void* data) noexcept {
  const std::size_t offset = offset_of(data);
  if (!device_.is_host() || !large_.covers(offset)) return false;
  const std::lock_guard lock(mutex_);
  return pool_.is_partly_unwritten({offset, offset + large_.size_at(offset)});
}

void Heap::deallocate_small_slowly(SmallBlock block, std::size_t size_class) noexcept {
  const std::lock_guard lock(mutex_);
  ThreadCache* cache = prepare_thread();
  tally_.count_free(*block.requested_bytes);
  if (!cache) return slabs_.give_back(block.data);
  if (!cache->has_room(size_class)) flush(*cache, size_class, (cache->count(size_class) + 1) / 2);
  // If the cache is still full, other size classes are using up its bytes.
  for (std::size_t other = kClassCount; !cache->has_room(size_class) && other-- > 0;) {
    flush(*cache, other, cache->count(other));
  }
  cache->push(size_class, block);
}

// The zone that covers an offset. Returns the large zone if none does, so callers check covers().
Zone& Heap::zone_at(std::size_t offset) {
  return medium_.covers(offset) ? medium_ : arena_.covers(offset) ? arena_ : large_;
}

bool Heap::deallocate_directly(void* data) noexcept {
  const Run block{offset_of(data), offset_of(data) + size_of(data)};
  if (!deallocate(data)) return false;
  const std::lock_guard lock(mutex_);
  if (!block.empty()) pool_.release_idle_at(block);
  return true;
}

std::size_t Heap::size_of(void* data) noexcept {
  if (const Slabs::Unit* unit = slabs_.find(data)) return *unit->block_at(data).requested_bytes;
  const Zone& zone = zone_at(offset_of(data));
  if (!zone.covers(offset_of(data))) return 0;
  const std::lock_guard lock(mutex_);
  return zone.size_at(offset_of(data));
}

std::size_t Heap::checked_size_of(void* data) noexcept {
  if (!slabs_.covers(data)) return size_of(data);
  // The lock keeps the slab from being dropped, and freezing keeps blocks from changing hands.
  const std::lock_guard lock(mutex_);
  if (!slabs_.is_taken(data)) return 0;
  const Slabs::Unit& unit = *slabs_.find(data);
  freeze_caches();
  std::size_t bytes = *unit.block_at(data).requested_bytes;
  for (const ThreadCache* cache = caches_.front(); cache; cache = cache->next) {
    if (cache->contains(unit.size_class, data)) bytes = 0;
  }
  unfreeze_caches();
  return bytes;
}

void* Heap::resize(void* data, std::size_t bytes) noexcept {
  Zone& zone = zone_for(bytes);
  if (bytes < kSmallLimit || !zone.covers(offset_of(data))) return nullptr;
  const std::lock_guard lock(mutex_);
  prepare_thread();
  const std::size_t old_bytes = zone.size_at(offset_of(data));
  if (!zone.resize(offset_of(data), bytes)) return nullptr;
  tally_.count_free(old_bytes);
  tally_.count_allocation(bytes);
  return data;
}

bool Heap::deallocate_extent(void* data) noexcept {
  const std::size_t offset = offset_of(data);
  Zone& zone = zone_at(offset);
  if (!zone.covers(offset)) return data == nullptr;
  const std::lock_guard lock(mutex_);
  prepare_thread();
  const std::size_t lent =
      has_lent_ ? pool_.lent_bytes({offset, offset + zone.size_at(offset)}) : 0;
  const std::size_t bytes = zone.give_back(offset);
  tally_.count_free(bytes - lent);
  return bytes > 0;
}

// Starts a slow-path call: merges this thread's tally into the heap's, and returns the thread's
// cache. The cache is made on first use, and is null if that fails.
ThreadCache* Heap::prepare_thread() noexcept {
  start_ticker();
  ThreadCache* cache = own_cache();
  if (cache) {
    merge_tally(*cache);
    return cache;
  }
  std::unique_ptr<ThreadCache> made(new (std::nothrow) ThreadCache(*this));
  if (!made || pthread_setspecific(cache_key_, made.get()) != 0) return nullptr;
  caches_.push_back(made.get());
  if (LookupEntry& entry = own_lookup_entry(); !entry.thread) {
    entry.cache = made.get();
    entry.thread = __builtin_thread_pointer();
  }
  return made.release();
}

// Gives this thread sole use of every thread's cache. Until unfreeze_caches(), other threads take
// the slow path, where they wait for the lock.
void Heap::freeze_caches() noexcept {
  frozen_.set(true);
  fence_.heavy();
  needs_full_fence_.set(!fence_.has_membarrier());
  for (ThreadCache* cache = caches_.front(); cache; cache = cache->next) {
    while (cache->busy.load(std::memory_order_acquire)) std::this_thread::yield();
  }
}

void Heap::on_thread_exit(void* value) {
  auto* cache = static_cast<ThreadCache*>(value);
  Heap& heap = cache->heap;
  const std::lock_guard lock(heap.mutex_);
  heap.destroy_cache(cache);
}

void Heap::flush(ThreadCache& cache, std::size_t size_class, std::size_t count) noexcept {
  cache.flush(size_class, count, [&](void* data) { slabs_.give_back(data); });
}

void Heap::flush_all(ThreadCache& cache) noexcept {
  merge_tally(cache);
  for (std::size_t i = 0; i < kClassCount; ++i) flush(cache, i, cache.count(i));
}

void Heap::destroy_cache(ThreadCache* cache) noexcept {
  flush_all(*cache);
  for (LookupEntry& entry : cache_lookup_) {
    if (entry.thread && entry.cache == cache) entry.thread = nullptr;
  }
  caches_.remove(cache);
  delete cache;
}

void Heap::lend(void* data, std::size_t bytes) noexcept {
  const std::lock_guard lock(mutex_);
  pool_.lend({offset_of(data), offset_of(data) + bytes});
  tally_.count_free(bytes);
  has_lent_ = true;
}

void Heap::count_outside(std::int64_t bytes) noexcept {
  const std::lock_guard lock(mutex_);
  tally_.append({bytes, bytes, 0});
  pool_.count_outside(bytes);
}

void Heap::keep_idle_within(std::size_t bytes) noexcept {
  const std::lock_guard lock(mutex_);
  pool_.keep_idle_within(bytes);
}

std::size_t Heap::reserved_bytes() {
  const std::lock_guard lock(mutex_);
  return pool_.reserved_bytes();
}

std::size_t Heap::touched_bytes(bool is_exact) {
  const std::lock_guard lock(mutex_);
  const auto live = static_cast<std::size_t>(std::max<std::int64_t>(tally_.live_bytes, 0));
  return subtract_or_zero(live + pool_.idle_bytes(), is_exact ? pool_.untouched_bytes() : 0);
}

std::size_t Heap::growth_allowed() {
  const std::lock_guard lock(mutex_);
  return subtract_or_zero(pool_.effective_limit(), pool_.reserved_bytes());
}

std::size_t Heap::release() {
  const std::lock_guard lock(mutex_);
  const std::size_t before = pool_.reserved_bytes();
  release_all();
  return before - pool_.reserved_bytes();
}

void Heap::release_all() noexcept {
  freeze_caches();
  for (ThreadCache* cache = caches_.front(); cache; cache = cache->next) flush_all(*cache);
  unfreeze_caches();
  slabs_.drop_empty_slabs();
  pool_.release_idle();
  if (Streams* const streams = device_.streams(); streams && streams->synchronize_if_needed()) {
    medium_.unclaim();
    large_.unclaim();
  }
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
  for (ThreadCache* cache = caches_.front(); cache; cache = cache->next) merge_tally(*cache);
  unfreeze_caches();
  AllocatorStats stats;
  stats.live_bytes = static_cast<std::size_t>(tally_.live_bytes);
  stats.peak_live_bytes = live_peak_.read(static_cast<std::size_t>(tally_.peak_live_bytes));
  stats.allocations = tally_.allocations;
  pool_.add_stats(stats);
  return stats;
}

void Heap::reset_peak() {
  const std::lock_guard lock(mutex_);
  gather_stats();
  live_peak_.reset(restart_peak());
  pool_.reset_peak();
}

LiveUsage Heap::take_usage() {
  const std::lock_guard lock(mutex_);
  const std::size_t live_bytes = gather_stats().live_bytes;
  return {live_bytes, live_peak_.take(restart_peak())};
}

std::size_t Heap::live_bytes() {
  const std::lock_guard lock(mutex_);
  if (ThreadCache* const cache = own_cache()) merge_tally(*cache);
  return static_cast<std::size_t>(std::max<std::int64_t>(tally_.live_bytes, 0));
}

std::size_t Heap::restart_peak() {
  return static_cast<std::size_t>(std::exchange(tally_.peak_live_bytes, tally_.live_bytes));
}

void Heap::start_ticker() noexcept {
  if (!ticker_ && idle_time_) {
    ticker_ = Ticker::try_start(mutex_, [this] { return release_expired(); });
  }
}

// The ticker's callback, which releases memory that has been idle too long. Returns the time until
// the next tick.
Clock::duration Heap::release_expired() {
  if (!idle_time_) return Ticker::interval_for(idle_time_);
  const Clock::time_point now = Clock::now();
  pool_.release_idle(now - *idle_time_);
  const AllocatorStats stats = gather_stats();
  const std::pair activity{stats.allocations, stats.live_bytes};
  if (std::exchange(last_activity_, activity) != activity) {
    quiet_since_ = now;
  } else if (quiet_since_ && now - *quiet_since_ >= *idle_time_) {
    // Nothing has used the heap for a whole idle time, so release its caches and holes too.
    release_all();
    quiet_since_.reset();
  }
  return Ticker::interval_for(idle_time_);
}

void Heap::before_fork() noexcept {
  mutex_.lock();
  freeze_caches();
  pool_.before_fork();
}

void Heap::after_fork_in_parent() noexcept {
  pool_.after_fork_in_parent();
  unfreeze_caches();
  mutex_.unlock();
}

void Heap::after_fork_in_child() noexcept {
  pool_.after_fork_in_child();
  for (ThreadCache *cache = caches_.front(), *next = nullptr; cache; cache = next) {
    next = cache->next;
    if (cache != own_cache()) destroy_cache(cache);
  }
  unfreeze_caches();
  Ticker::abandon_after_fork(ticker_);
  mutex_.unlock();
}

}  // namespace memstow

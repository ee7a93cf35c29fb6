#include "alloc/pool/pool.h"

#include <bit>
#include <utility>

namespace memstow {
namespace {

// The largest block that a pool will try to get. No device has this much, and rounding a smaller
// size cannot overflow.
constexpr std::size_t kMaxPooledBytes = std::size_t{1} << 62;
constexpr std::size_t kMinCacheCap = 32 * MiB;

}  // namespace

Pool::Pool(Device& device, Kind kind) : device_(device), kind_(kind) { watch_forks(*this); }

Pool::~Pool() {
  stop_watching_forks(*this);
  ticker_.reset();
  for (const auto& [data, entry] : entries_) device_.deallocate(data, entry.size());
}

void Pool::configure(const PoolSettings& settings) {
  const std::lock_guard lock(mutex_);
  const auto shape = [](const PoolSettings& of) {
    return std::tuple(of.page_bytes, of.large_bytes, of.cutoff_bytes, of.memory.huge_pages);
  };
  const bool is_cache_stale =
      shape(settings) != shape(settings_) || stats_.reserved_bytes > settings.memory.limit_bytes;
  settings_ = settings;
  shrink_cache_to(is_cache_stale ? 0 : most_cached_bytes());
  if (ticker_) ticker_->tick_now();
  if (cached_bytes_ > 0) start_ticker();
}

// The size of the block that this kind of pool uses for a request of `bytes`.
std::size_t Pool::rounded(std::size_t bytes) const {
  if (kind_ == Kind::kNaive || bytes > kMaxPooledBytes) return bytes;
  if (kind_ == Kind::kPooled) {
    const std::size_t size = round_up(bytes, settings_.page_bytes);
    return size > settings_.large_bytes ? round_up(size, settings_.large_bytes) : size;
  }
  if (bytes > settings_.cutoff_bytes) return round_up(bytes, settings_.cutoff_bytes);
  return std::bit_ceil(std::max(bytes, settings_.page_bytes));
}

void* Pool::allocate(Request request) {
  request.check();
  if (request.bytes == 0) return nullptr;
  request.alignment = std::max(request.alignment, static_cast<std::uint32_t>(device_.alignment()));
  std::unique_lock lock(mutex_);
  const std::size_t size = rounded(request.bytes);
  Entry* const cached = take_cached({request.lane, size, request.alignment});
  Entry& entry = cached ? *cached : take_fresh(request, size);
  entry.requested_bytes = request.bytes;
  entry.seen_resident &= !request.zeroed;
  ++stats_.allocations;
  stats_.peak_live_bytes = std::max(stats_.peak_live_bytes, stats_.live_bytes += request.bytes);
  most_in_use_bytes_ = std::max(most_in_use_bytes_, stats_.reserved_bytes - cached_bytes_);
  void* const data = entry.data;
  lock.unlock();
  if (request.zeroed && (cached || !device_.starts_as_zeros(size)))
    device_.zero(data, request.bytes);
  return data;
}

Pool::Entry* Pool::take_cached(Shape shape) {
  const auto end = buckets_.upper_bound({shape.lane, shape.size, kUnlimited});
  for (auto bucket = buckets_.lower_bound(shape); bucket != end; ++bucket) {
    if (Link* const newest = bucket->second.cached.back()) {
      uncache(*newest->entry);
      return newest->entry;
    }
  }
  return nullptr;
}

// Gets a new block from the device, emptying the cache first if memory is short. Throws
// OutOfMemory.
Pool::Entry& Pool::take_fresh(Request request, std::size_t size) {
  if (device_bytes_ == 0 || cached_bytes_ > 0) {
    const auto [free_bytes, total_bytes] = device_.recent_memory_info();
    const auto reserve = static_cast<double>(total_bytes) * settings_.reserve_share;
    if (size > subtract_or_zero(free_bytes, static_cast<std::size_t>(reserve))) shrink_cache_to(0);
    device_bytes_ = total_bytes;
  }
  Entry* entry = nullptr;
  Shortage shortage = try_fresh({request.lane, size, request.alignment}, entry);
  if (shortage != Shortage::kNone && cached_bytes_ > 0) {
    shrink_cache_to(0);
    shortage = try_fresh({request.lane, size, request.alignment}, entry);
  }
  if (shortage == Shortage::kNone) return *entry;
  throw OutOfMemory(shortage, request.bytes, stats_, effective_limit(), device_);
}

Shortage Pool::check_limit(std::size_t growth) {
  if (growth > kMaxPooledBytes) return Shortage::kDevice;
  if (stats_.reserved_bytes + growth > settings_.memory.limit_bytes) return Shortage::kLimit;
  const bool lacks_headroom = settings_.memory.heed_headroom && growth > headroom(growth);
  return lacks_headroom ? Shortage::kHeadroom : Shortage::kNone;
}

Shortage Pool::try_fresh(Shape shape, Entry*& entry) {
  const std::size_t size = shape.size;
  if (const Shortage shortage = check_limit(size); shortage != Shortage::kNone) return shortage;
  void* const data = device_.allocate(size, shape.alignment, settings_.memory.huge_pages);
  if (!data) return Shortage::kDevice;
  try {
    entry = &entries_[data];
    entry->bucket = buckets_.try_emplace(shape).first;
  } catch (const std::bad_alloc&) {
    entries_.erase(data);
    device_.deallocate(data, size);
    return Shortage::kDevice;
  }
  entry->data = data;
  entry->in_bucket.entry = entry->by_age.entry = entry;
  ++entry->bucket->second.blocks;
  ++stats_.device_calls;
  stats_.peak_reserved_bytes = std::max(stats_.peak_reserved_bytes, stats_.reserved_bytes += size);
  is_used_.store(true, std::memory_order_relaxed);
  return Shortage::kNone;
}

// How many more bytes the device can give. As in PagePool::headroom(), the unwritten parts of our
// blocks are subtracted, and looked for only when the answer depends on them.
std::size_t Pool::headroom(std::size_t wanted_bytes) {
  const MemoryInfo info = wanted_bytes < MiB ? device_.recent_memory_info() : device_.memory_info();
  if (const std::size_t at_least = info.headroom(stats_.reserved_bytes); at_least >= wanted_bytes) {
    return at_least;
  }
  std::size_t untouched = 0;
  for (auto& [data, entry] : entries_) {
    const std::size_t bytes = entry.seen_resident ? 0 : device_.untouched_bytes(data, entry.size());
    entry.seen_resident = bytes == 0;
    untouched += bytes;
  }
  return device_.memory_info().headroom(untouched);
}

std::size_t Pool::effective_limit() {
  if (!settings_.memory.heed_headroom) return settings_.memory.limit_bytes;
  return std::min(settings_.memory.limit_bytes, stats_.reserved_bytes + headroom(kUnlimited));
}

// The cap on cached bytes. By default it follows the peak in use, since a program that repeats its
// work can reuse about that much.
std::size_t Pool::most_cached_bytes() const {
  return settings_.most_cached_bytes.value_or(
      std::max(kMinCacheCap, std::min(most_in_use_bytes_, device_bytes_ / 2)));
}

Pool::Entry* Pool::find_live(void* block) {
  const auto found = entries_.find(block);
  return found == entries_.end() || found->second.requested_bytes == 0 ? nullptr : &found->second;
}

bool Pool::give_back(void* block, bool may_cache) noexcept {
  if (!block || !is_used_.load(std::memory_order_relaxed)) return !block;
  const std::lock_guard lock(mutex_);
  Entry* const entry = find_live(block);
  if (!entry) return false;
  stats_.live_bytes -= std::exchange(entry->requested_bytes, 0);
  const std::size_t cap = most_cached_bytes();
  if (!may_cache || entry->size() > cap || stats_.reserved_bytes > settings_.memory.limit_bytes) {
    discard(*entry);
    return true;
  }
  shrink_cache_to(cap - entry->size());
  entry->cached_since = Clock::now();
  entry->bucket->second.cached.push_back(&entry->in_bucket);
  by_age_.push_back(&entry->by_age);
  cached_bytes_ += entry->size();
  start_ticker();
  return true;
}

std::size_t Pool::size_of(void* block) noexcept {
  if (!is_used_.load(std::memory_order_relaxed)) return 0;
  const std::lock_guard lock(mutex_);
  const Entry* const entry = find_live(block);
  return entry ? entry->requested_bytes : 0;
}

void* Pool::resize(void* block, std::size_t bytes) noexcept try {
  const std::lock_guard lock(mutex_);
  Entry* entry = find_live(block);
  if (entry && rounded(bytes) != entry->size()) entry = remap(*entry, rounded(bytes));
  if (!entry) return nullptr;
  stats_.live_bytes += bytes - std::exchange(entry->requested_bytes, bytes);
  stats_.peak_live_bytes = std::max(stats_.peak_live_bytes, stats_.live_bytes);
  ++stats_.allocations;
  return entry->data;
} catch (const std::bad_alloc&) {
  return nullptr;
}

// Has the device resize a block without copying it. Returns null if it cannot.
Pool::Entry* Pool::remap(Entry& entry, std::size_t size) {
  const std::size_t old_size = entry.size();
  if (size > old_size && check_limit(size - old_size) != Shortage::kNone) return nullptr;
  const auto bucket = buckets_.try_emplace({kNoLane, size, kMinAlignment}).first;
  ++bucket->second.blocks;
  void* const data = device_.remap(entry.data, old_size, size);
  remove_from_bucket(data ? std::exchange(entry.bucket, bucket) : bucket);
  if (!data) return nullptr;
  // The table keeps its size, so this allocates nothing.
  auto node = entries_.extract(std::exchange(entry.data, data));
  node.key() = data;
  node.mapped().seen_resident = false;
  ++stats_.device_calls;
  stats_.reserved_bytes += size - old_size;
  stats_.peak_reserved_bytes = std::max(stats_.peak_reserved_bytes, stats_.reserved_bytes);
  return &entries_.insert(std::move(node)).position->second;
}

void Pool::remove_from_bucket(Buckets::iterator bucket) noexcept {
  if (--bucket->second.blocks == 0) buckets_.erase(bucket);
}

void Pool::uncache(Entry& entry) noexcept {
  entry.bucket->second.cached.remove(&entry.in_bucket);
  by_age_.remove(&entry.by_age);
  cached_bytes_ -= entry.size();
}

void Pool::discard(Entry& entry) noexcept {
  void* const data = entry.data;
  device_.deallocate(data, entry.size());
  ++stats_.device_calls;
  stats_.reserved_bytes -= entry.size();
  remove_from_bucket(entry.bucket);
  entries_.erase(data);
}

void Pool::shrink_cache_to(std::size_t bytes) noexcept {
  while (cached_bytes_ > bytes) {
    Entry& oldest = *by_age_.front()->entry;
    uncache(oldest);
    discard(oldest);
  }
}

std::size_t Pool::release() {
  const std::lock_guard lock(mutex_);
  const std::size_t released = cached_bytes_;
  shrink_cache_to(0);
  most_in_use_bytes_ = stats_.reserved_bytes;
  return released;
}

AllocatorStats Pool::stats() {
  const std::lock_guard lock(mutex_);
  AllocatorStats stats = stats_;
  stats.peak_live_bytes = live_peak_.read(stats.peak_live_bytes);
  return stats;
}

LiveUsage Pool::take_usage() {
  const std::lock_guard lock(mutex_);
  const std::size_t running = std::exchange(stats_.peak_live_bytes, stats_.live_bytes);
  return {stats_.live_bytes, live_peak_.take(running)};
}

void Pool::reset_peak() {
  const std::lock_guard lock(mutex_);
  live_peak_.reset(std::exchange(stats_.peak_live_bytes, stats_.live_bytes));
  stats_.peak_reserved_bytes = stats_.reserved_bytes;
}

void Pool::start_ticker() noexcept {
  if (!ticker_ && settings_.idle_time) {
    ticker_ = Ticker::try_start(mutex_, [this] { return release_expired(); });
  }
}

// The ticker's callback, which frees blocks that have been cached too long. Returns the time until
// the next tick.
Clock::duration Pool::release_expired() {
  const std::optional<Clock::duration> idle_time = settings_.idle_time;
  while (idle_time && by_age_.front() &&
         Clock::now() - by_age_.front()->entry->cached_since >= *idle_time) {
    shrink_cache_to(cached_bytes_ - 1);
  }
  return Ticker::interval_for(idle_time);
}

void Pool::after_fork_in_child() noexcept {
  // Once the parent reused its cached blocks, the child would hold useless copies of them.
  shrink_cache_to(0);
  Ticker::abandon_after_fork(ticker_);
  mutex_.unlock();
}

}  // namespace memstow

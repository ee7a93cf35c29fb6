// The thread that follows the room in the machine or container, and makes up for accesses that
// nobody announced, such as NumPy's and those of a save.
#include "offload/pager.h"

namespace memstow::offload {
namespace {

using namespace std::chrono_literals;

// Free memory includes the page cache, of which the running libraries' code must stay. The margin
// also covers the writers' buffers, and what the program takes between two looks.
constexpr std::size_t kMarginBytes = 96 * MiB;
constexpr auto kShortestNap = 15ms, kLongestNap = 1000ms;
// Each one makes the program take its write faults again.
constexpr auto kTimeBetweenWritebacks = 100ms;
// No program takes memory faster than this.
constexpr std::size_t kMostBytesInMillisecond = 20 * MiB;

}  // namespace

void Pager::watch(Lock& lock) {
  Clock::duration nap = kLongestNap;
  if (is_on_) nap = read_room(lock);
  if (is_on_ && mover_.offloaded_bytes()) nap = kShortestNap;
  if (is_on_) catch_up();
  if (Clock::now() >= next_collection_) {
    disk_.collect();
    std::erase_if(sources_, [](const auto& each) { return each.second.expired(); });
    next_collection_ = Clock::now() + kLongestNap;
  }
  const std::vector<std::shared_ptr<PageFile>> files = disk_.cached_files();
  // A container counts dirty pages, and cannot take them back until they are written.
  const bool must_write =
      is_on_ && is_cache_short_ && mover_.has_shared_pieces() && Clock::now() >= next_writeback_;
  if (must_write) next_writeback_ = Clock::now() + kTimeBetweenWritebacks;
  lock.unlock();
  int error = 0;
  for (const std::shared_ptr<PageFile>& file : files) {
    if (must_write) file->start_writing();
    if (const int late = file->take_late_error()) error = late;
  }
  lock.lock();
  if (error) rescue(error);
  if (!is_stopping_) wakes_watcher_.wait_for(lock, nap);
}

// Returns how long the room will last at the least.
Clock::duration Pager::read_room(Lock& lock) {
  // Memory that is taken or freed during the reading must not count twice.
  const auto held_bytes = [&](bool is_exact) {
    return subtract_or_zero(heap_.touched_bytes(is_exact), mover_.cached_bytes());
  };
  const bool is_near = room_bytes_ / 2 < resident_bytes() + mover_.offloaded_bytes();
  const std::size_t held_before = held_bytes(is_near);
  const auto read = settings_.read_memory;
  lock.unlock();
  const MemoryInfo info = read ? read() : allocator_.device().memory_info();
  lock.lock();
  const std::size_t held = std::min(held_before, held_bytes(is_near));
  std::size_t margin = std::min(kMarginBytes, info.total_bytes / 4) + info.total_bytes / 50;
  // Data workers fill their batches faster than a disk can make room.
  if (mover_.offloaded_bytes() && disk_.has_children()) margin += info.total_bytes / 8;
  const std::size_t spare = subtract_or_zero(info.free_bytes, margin) / settings_.sharers;
  room_bytes_ = subtract_or_zero(held + spare, subtract_or_zero(margin, info.free_bytes));
  const std::size_t total = resident_bytes() + mover_.offloaded_bytes();
  is_cache_short_ = total + std::min(total, margin) > room_bytes_;
  const std::chrono::milliseconds lasts(spare / kMostBytesInMillisecond);
  return std::clamp<Clock::duration>(lasts, kShortestNap, kLongestNap);
}

void Pager::catch_up() {
  const std::size_t most = settings_.is_soft ? room_bytes_ : limit();
  if (const std::size_t excess = subtract_or_zero(resident_bytes(), most + leaving_bytes_)) {
    evict({excess, 0, resident_bytes() > room_bytes_ ? Reach::kRecent : Reach::kIdle});
  }
  heap_.keep_idle_within(subtract_or_zero(most, resident_bytes()));
  if (!mover_.pieces_in_files() || Clock::now() < next_sweep_) return;
  const auto read_unexplained = [&] {
    ResidentSet set = read_resident_set();
    const auto cached = static_cast<std::int64_t>(mover_.cached_bytes());
    set.anonymous_bytes -= static_cast<std::int64_t>(heap_.reserved_bytes()) - cached;
    set.file_bytes -= cached;
    return set;
  };
  const ResidentSet now = read_unexplained();
  const auto slack = static_cast<std::int64_t>(std::clamp(limit() / 32, MiB, 16 * MiB));
  unexplained_.anonymous_bytes = std::min(unexplained_.anonymous_bytes, now.anonymous_bytes);
  unexplained_.file_bytes = std::min(unexplained_.file_bytes, now.file_bytes);
  // Where the machine's room is the limit, the kernel takes clean pages back by itself.
  const bool has_been_read =
      now.file_bytes > unexplained_.file_bytes + slack && limit() < room_bytes_;
  if (!has_been_read && now.anonymous_bytes <= unexplained_.anonymous_bytes + slack) return;
  sweep(has_been_read);
  unexplained_ = read_unexplained();
}

// Takes out of the process the pages that offloaded pieces have gained by being touched.
void Pager::sweep(bool releases_clean_pages) {
  const Clock::time_point start = Clock::now();
  Pieces changed, others;
  for (auto& [data, piece] : pieces_) {
    if (!piece.is_in_file()) continue;
    piece.is_changed = piece.backing == Backing::kPrivate && mover_.can_find_changes() &&
                       mover_.has_own_pages(piece);
    if (piece.is_changed) {
      changed.push_back(&piece);
    } else if (!piece.is_resident && releases_clean_pages) {
      others.push_back(&piece);
    }
  }
  mover_.release(others, /*must_uncache=*/false);
  next_sweep_ = Clock::now() + 8 * (Clock::now() - start);
  Pieces streamed;
  for (Piece* const piece : changed) {
    set_leaving(*piece, false);
    // A resident one is memory now, whatever the rest of its pages are.
    if (piece->is_resident) mover_.pull({piece});
    if (piece->is_resident || !mover_.can_write()) continue;
    piece->needs_sharing = true;
    streamed.push_back(piece);
  }
  // One pause for all of them keeps the writer from outrunning the disk.
  mover_.write_out(streamed, is_cache_short_);
}

// The disk has failed a write that the page cache had taken. The bytes are still in that cache,
// but the system may now drop them at any time, so they are copied to memory.
void Pager::rescue(int error) {
  disk_.fail(DiskError::kCannotWrite, error);
  for (auto& [data, piece] : pieces_) {
    if (!piece.is_in_file() || !piece.is_unconfirmed) continue;
    set_leaving(piece, false);
    const bool is_whole = cached_bytes(piece.data, piece.bytes) == piece.bytes;
    if (is_whole || resident_bytes() + piece.bytes <= room_bytes_) mover_.pull({&piece});
    if (!is_whole || piece.is_in_file()) disk_.fail(DiskError::kMayHaveLostWrites, error);
  }
}

}  // namespace memstow::offload

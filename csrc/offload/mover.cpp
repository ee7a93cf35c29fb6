#include "offload/mover.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <cstring>
#include <fstream>

#include "device/host_memory.h"
#include "offload/pause.h"

#ifndef MADV_COLD
#define MADV_COLD 20
#endif

namespace memstow::offload {
namespace {

constexpr auto kTimeAfterFailedPause = std::chrono::seconds(2);
constexpr int kMostFailedPauses = 3;

// Otherwise the kernel would hold all of a huge page at either end until memory ran short.
void split_huge_pages(const Piece& piece) {
  const auto first = reinterpret_cast<std::uintptr_t>(piece.data);
  const std::size_t page = system_page_bytes();
  if (first % kPageBytes) madvise(piece.data, page, MADV_COLD);
  if ((first + piece.bytes) % kPageBytes) madvise(piece.data + piece.bytes - page, page, MADV_COLD);
}

}  // namespace

Mover::Mover(Heap& heap, Disk& disk) : heap_(heap), disk_(disk) {}

void Mover::count(const Piece& piece, int sign) noexcept {
  if (piece.backing == Backing::kHeap) return;
  const auto one = static_cast<std::size_t>(sign);
  moved_pieces_ += one;
  pieces_in_files_ += one * piece.is_in_file();
  shared_pieces_ += one * (piece.backing == Backing::kShared);
  if (!piece.is_resident) {
    offloaded_bytes_ += one * piece.bytes;
    if (sign > 0) peak_offloaded_bytes_ = std::max(peak_offloaded_bytes_, offloaded_bytes_);
    return;
  }
  cached_bytes_ += one * piece.bytes * piece.is_in_file();
  heap_.count_outside(sign * static_cast<std::int64_t>(piece.bytes));
}

void Mover::set_state(Piece& piece, Backing backing, bool is_resident) noexcept {
  if (piece.backing == Backing::kHeap) heap_.lend(piece.data, piece.bytes);
  count(piece, -1);
  piece.backing = backing, piece.is_resident = is_resident;
  piece.is_loaded = !piece.is_in_file();
  piece.is_awaited = false;
  count(piece, 1);
}

void Mover::set_resident(Piece& piece, bool is_resident) noexcept {
  set_state(piece, piece.backing, is_resident);
}

void Mover::remove(Piece& piece) noexcept {
  if (piece.origin == Origin::kMapped) {
    // Other tensors or arrays may still use the mapping, so its bytes must stay.
    freeze(piece);
    if (piece.extent) disk_.abandon(piece.data, std::move(piece.extent));
  } else if (piece.is_in_file() ||
             (piece.origin == Origin::kHeap && piece.backing != Backing::kHeap)) {
    // If this fails, the next block lands on the extent, which must then never be used again.
    if (!map_blank(piece.data, piece.bytes, /*is_huge=*/false) && piece.extent) {
      freeze(piece);
      disk_.abandon(piece.data, std::move(piece.extent));
    }
  }
  count(piece, -1);
}

void Mover::start_in_memory(Piece& piece) noexcept {
  madvise(piece.data, piece.bytes, MADV_HUGEPAGE);
  piece.backing = Backing::kMemory;
  add(piece);
}

bool Mover::start_in_file(Piece& piece) noexcept {
  if (!has_spare_mappings(piece)) return false;
  std::shared_ptr<Extent> extent = disk_.take(piece.bytes, /*is_direct=*/false, /*is_zeroed=*/true);
  if (!extent) return false;
  if (Mapping mapping = extent->map(/*is_shared=*/true); !mapping || !mapping.move_to(piece.data)) {
    disk_.fail(DiskError::kCannotWrite, errno);
    return false;
  }
  piece.backing = Backing::kShared;
  piece.is_resident = piece.is_loaded = false;
  piece.is_unconfirmed = extent->was_mapped_shared = true;
  piece.extent = std::move(extent);
  disk_.bytes_written += piece.bytes;
  add(piece);
  return true;
}

// Each moved piece takes up to two of the kernel's mappings, and others need some too.
bool Mover::has_spare_mappings(const Piece& piece) noexcept {
  if (!most_moved_pieces_) {
    std::size_t most = 65530;
    std::ifstream("/proc/sys/vm/max_map_count") >> most;
    most_moved_pieces_ = most / 3;
  }
  if (piece.backing != Backing::kHeap || moved_pieces_ < most_moved_pieces_) return true;
  disk_.fail(DiskError::kTooManyMappings, ENOMEM);
  return false;
}

std::shared_ptr<Extent> Mover::take_extent(const Piece& piece, bool must_reach_disk) noexcept {
  if (!has_spare_mappings(piece)) return nullptr;
  return disk_.take(piece.bytes, must_reach_disk && !piece.needs_sharing, /*is_zeroed=*/false);
}

template <typename Work>
void Mover::in_pause(Work work) noexcept {
  if (Clock::now() < next_pause_) return;
  page_map();
  if (const Pause pause; pause) {
    failed_pauses_ = 0;
    return work();
  }
  next_pause_ = Clock::now() + kTimeAfterFailedPause;
  if (++failed_pauses_ >= kMostFailedPauses) disk_.fail(DiskError::kCannotPause, EBUSY);
}

void Mover::plan_move(std::vector<Move>& moves, Piece& piece, std::shared_ptr<Extent> extent) {
  if (!extent) return;
  Mapping mapping = extent->map(piece.needs_sharing);
  if (!mapping) return disk_.fail(DiskError::kCannotWrite, errno);
  const Backing backing = piece.needs_sharing ? Backing::kShared : Backing::kPrivate;
  moves.push_back({&piece, backing, std::move(extent), std::move(mapping)});
}

// Puts each mapping in its piece's place, if prepare(move) has found or made their bytes equal.
template <typename Prepare>
void Mover::replace(std::vector<Move>& moves, Prepare prepare) noexcept {
  std::erase_if(moves, [&](const Move& move) { return is_registered_with_gpu(*move.piece); });
  if (moves.empty()) return;
  in_pause([&] {
    for (Move& move : moves) {
      if (!prepare(move)) continue;
      if (!move.piece->is_in_file()) split_huge_pages(*move.piece);
      move.is_done = move.mapping.move_to(move.piece->data);
      if (!move.is_done) move.error = errno;
    }
  });
  for (Move& move : moves) {
    if (move.error) disk_.fail(DiskError::kCannotWrite, move.error);
    if (!move.is_done) continue;
    Piece& piece = *move.piece;
    if (move.backing == Backing::kShared) move.extent->was_mapped_shared = true;
    piece.is_unconfirmed = move.backing == Backing::kShared;
    piece.is_changed = false;
    piece.extent = std::move(move.extent), piece.source = nullptr;
    set_state(piece, move.backing, /*is_resident=*/move.backing == Backing::kMemory);
  }
}

void Mover::release(const Pieces& pieces, bool must_uncache) noexcept {
  bool is_done = false;
  const auto take_out = [&] {
    for (Piece* const piece : pieces) {
      piece->is_changed = piece->backing == Backing::kPrivate && has_own_pages(*piece);
      if (!piece->is_changed) madvise(piece->data, piece->bytes, MADV_DONTNEED);
    }
    is_done = true;
  };
  const auto is_shared = [](const Piece* piece) { return piece->backing == Backing::kShared; };
  std::ranges::all_of(pieces, is_shared) ? take_out() : in_pause(take_out);
  for (Piece* const piece : pieces) {
    if (!is_done || piece->is_changed) continue;
    set_resident(*piece, false);
    if (!must_uncache) continue;
    if (piece->extent) piece->extent->uncache();
    if (!piece->source) continue;
    posix_fadvise(piece->source->get(), static_cast<off_t>(piece->source_offset),
                  static_cast<off_t>(piece->bytes), POSIX_FADV_DONTNEED);
  }
}

void Mover::write_out(const Pieces& pieces, bool must_reach_disk) {
  const Clock::time_point start = Clock::now();
  std::vector<Move> moves;
  for (Piece* const piece : pieces) {
    if (!is_blank(*piece)) {
      plan_move(moves, *piece, take_extent(*piece, must_reach_disk));
    } else if (has_spare_mappings(*piece)) {
      // Whatever fills it may well go unseen.
      piece->needs_sharing = true;
      plan_move(moves, *piece, disk_.take(piece->bytes, /*is_direct=*/false, /*is_zeroed=*/true));
      if (!moves.empty() && moves.back().piece == piece) moves.back().is_blank = true;
    }
  }
  std::size_t written = 0;
  replace(moves, [&](Move& move) {
    if (move.is_blank && is_blank(*move.piece)) return true;
    move.error = move.extent->write(move.piece->data, must_reach_disk);
    written += move.piece->bytes;
    return !move.error;
  });
  for (const Move& move : moves) move.piece->is_unconfirmed |= move.is_done && !must_reach_disk;
  disk_.bytes_written += written;
  if (written) disk_.writing.note(written, seconds_since(start));
}

void Mover::commit(std::span<const Written> written) {
  std::vector<Move> moves;
  for (const Written& each : written) {
    plan_move(moves, *each.piece, each.extent);
    if (!moves.empty() && moves.back().piece == each.piece) moves.back().copy = each.copy;
  }
  replace(moves, [](Move& move) {
    const bool is_same = std::memcmp(move.piece->data, move.copy, move.piece->bytes) == 0;
    // Something is writing to it unseen, so next time the other threads will have to wait.
    if (!is_same) move.piece->is_changed = move.piece->needs_sharing = true;
    return is_same;
  });
}

void Mover::share(const Pieces& pieces, bool must_reach_disk) {
  std::vector<Move> moves;
  for (Piece* const piece : pieces) {
    piece->needs_sharing = true;
    const std::shared_ptr<Extent>& extent = piece->extent;
    if (extent && !extent->file->is_direct() && extent->is_writable()) {
      plan_move(moves, *piece, extent);
    }
  }
  replace(moves, [&](Move& move) { return !has_own_pages(*move.piece); });
  for (Piece* const piece : pieces) {
    if (piece->backing != Backing::kShared) write_out({piece}, must_reach_disk);
  }
}

void Mover::pull(const Pieces& pieces) {
  const Clock::time_point start = Clock::now();
  std::size_t bytes = 0;
  std::vector<Move> moves;
  for (Piece* const piece : pieces) {
    // Without this, a page that cannot be read would kill the process.
    if (!piece->is_loaded && !populate(piece->data, piece->bytes)) {
      disk_.fail(DiskError::kCannotRead, EIO);
    } else if (Mapping memory = Mapping::of_memory(piece->data, piece->bytes)) {
      moves.push_back({piece, Backing::kMemory, nullptr, std::move(memory)});
      bytes += piece->bytes;
    }
  }
  replace(moves, [](Move& move) {
    std::memcpy(move.mapping.data(), move.piece->data, move.piece->bytes);
    return true;
  });
  if (bytes) disk_.pulling.note(bytes, seconds_since(start));
}

// Both mappings show the same pages of the file, so no other thread has to wait.
void Mover::freeze(Piece& piece) noexcept {
  if (piece.backing != Backing::kShared) return;
  if (Mapping mapping = piece.extent->map(/*is_shared=*/false);
      mapping && mapping.move_to(piece.data)) {
    set_state(piece, Backing::kPrivate, piece.is_resident);
  } else {
    // A child that crashes on it is better than one that changes it.
    madvise(piece.data, piece.bytes, MADV_DONTFORK);
  }
}

}  // namespace memstow::offload

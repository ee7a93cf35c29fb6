// Brings an op's operands into memory, and reads ahead for the ops that will follow.
#include "offload/pager.h"

namespace memstow::offload {
namespace {

constexpr double kTrustForUse = 1.0 / 16, kLeastTrust = 1.0 / 8;

}  // namespace

MemstowNeed Pager::begin_op(Spans operands) {
  const Lock lock(mutex_);
  ++running_ops_, ++own_running_ops_;
  order_.begin_op();
  MemstowNeed need{0, is_on_ && mover_.pieces_in_files() > 0, false};
  for (const MemstowSpan& span : operands) {
    const Pieces pieces = pieces_in(span.data, span.bytes);
    need.has_unknown |= is_on_ && pieces.empty() && !heap_.covers(const_cast<void*>(span.data));
    for (Piece* const piece : pieces) {
      if (!piece->is_resident && order_.age(*piece)) need.missing_bytes += piece->bytes;
      order_.note_use(*piece);
      set_leaving(*piece, false);
    }
  }
  return need;
}

// Counts a piece as resident, before its pages are read.
void Pager::admit(Piece& piece) {
  heap_.keep_idle_within(subtract_or_zero(free_bytes(), piece.bytes));
  mover_.set_resident(piece, true);
  disk_.bytes_read += piece.bytes;
}

bool Pager::fetch(Spans operands) {
  Lock lock(mutex_);
  const Clock::time_point start = Clock::now();
  const double waited_before = waited_seconds_;
  std::size_t missing = 0, unread = 0;
  char* unforeseen = nullptr;
  for (const MemstowSpan& span : operands) {
    for (Piece* const piece : pieces_in(span.data, span.bytes)) {
      missing += piece->bytes * !piece->is_resident;
      const bool was_away = !piece->is_resident || std::exchange(piece->is_awaited, false);
      if (was_away) piece->was_read_in_vain = false, trust_ = std::min(1.0, trust_ + kTrustForUse);
      if (was_away && !order_.is_periodic(*piece)) unforeseen = piece->data;
    }
  }
  if (missing) make_room(lock, missing + slack_bytes(), Reach::kRecent);
  for (const MemstowSpan& span : operands) {
    for (Piece* const piece : pieces_in(span.data, span.bytes)) {
      if (piece->is_resident) continue;
      if (piece->bytes + slack_bytes() <= free_bytes()) {
        admit(*piece);
      } else {
        // The op runs from the mapping.
        unread += piece->bytes * (1 + span.is_written);
        disk_.bytes_read += piece->bytes;
        disk_.bytes_written += piece->bytes * span.is_written;
      }
    }
  }
  read_ahead(piece_at(unforeseen));
  const bool has_loaded = load(lock, operands);
  if (has_loaded) prepare_writes(operands);
  waited_seconds_ = waited_before + seconds_since(start) +
                    static_cast<double>(unread) * disk_.reading.seconds_per_byte();
  return has_loaded;
}

// Reads the resident operands that have not been read yet, with the workers' help.
bool Pager::load(Lock& lock, Spans operands) {
  std::vector<std::span<char>> unloaded;
  for (const MemstowSpan& span : operands) {
    for (const Piece* const piece : pieces_in(span.data, span.bytes)) {
      if (!piece->is_resident || piece->is_loaded) continue;
      if (!unloaded.empty()) read_soon(*piece, /*is_urgent=*/true);
      unloaded.emplace_back(piece->data, piece->bytes);
    }
  }
  for (const std::span<char> pages : unloaded) {
    if (const Piece* const piece = piece_at(pages.data()); !piece || piece->is_loaded) continue;
    lock.unlock();
    const bool is_read = mover_.read(pages);
    lock.lock();
    if (!is_read) return disk_.fail(DiskError::kCannotRead, EIO), false;
    if (Piece* const piece = piece_at(pages.data())) piece->is_loaded = piece->is_resident;
  }
  return true;
}

// Writing through a file's mapping takes a fault for each page, so memory is better if there is
// room.
void Pager::prepare_writes(Spans operands) {
  Pieces resident, streamed;
  std::size_t bytes = 0;
  for (const MemstowSpan& span : operands) {
    for (Piece* const piece : span.is_written ? pieces_in(span.data, span.bytes) : Pieces()) {
      Pieces& list = piece->is_resident ? resident : streamed;
      if (!piece->is_in_file() || std::ranges::count(list, piece)) continue;
      if (!piece->is_resident && piece->backing == Backing::kShared) continue;
      set_leaving(*piece, false);
      list.push_back(piece);
      // Until a piece has moved, it takes its memory twice.
      if (piece->is_resident && (bytes += piece->bytes) >= kMostPieceBytes) {
        mover_.pull(std::exchange(resident, {}));
        bytes = 0;
      }
    }
  }
  mover_.pull(resident);
  mover_.share(streamed, is_cache_short_);
}

void Pager::read_ahead(const Piece* unforeseen) {
  if (!mover_.offloaded_bytes() || settings_.is_soft || order_.now() < next_read_ahead_) return;
  std::size_t ahead = 0, most_ahead = std::size_t(trust_ * double(window_bytes() / 2));
  const auto visit = [&](Uses& uses, std::uint64_t distance) {
    auto& piece = static_cast<Piece&>(uses);
    if (piece.is_resident ? !piece.is_awaited : piece.was_read_in_vain) return true;
    if (!piece.is_resident) {
      if (trust_ < kLeastTrust) return false;
      const std::size_t wanted = piece.bytes + slack_bytes();
      if (const std::size_t lack = subtract_or_zero(wanted, free_bytes() + leaving_bytes_)) {
        // It takes the place only of what is needed much later.
        const Demand demand{0, lack + most_ahead / 2, Reach::kIdle, 2 * distance + 32};
        if (!evict(demand)) next_read_ahead_ = order_.now() + UseOrder::kRecentOps / 2;
      }
      if (wanted > free_bytes()) return false;
      admit(piece);
      piece.is_awaited = true;
      if (!order_.is_periodic(piece)) piece.expected_at = order_.now();
      read_soon(piece, /*is_urgent=*/false);
    }
    return (ahead += piece.bytes) < most_ahead;
  };
  order_.for_each_upcoming(visit);
  ahead = 0, most_ahead /= 2;
  if (unforeseen) order_.for_each_neighbour(*unforeseen, visit);
}

}  // namespace memstow::offload

#include "forecast/dry_mover.h"

namespace memstow::forecast {

using offload::Backing;
using offload::Piece;
using offload::Pieces;

double DryMover::spend(std::size_t bytes, const Pace& pace) {
  seconds += pace.seconds_for(bytes);
  return pace.seconds_for(bytes);
}

bool DryMover::start_in_file(Piece& piece) noexcept {
  piece.backing = is_mapping ? Backing::kPrivate : Backing::kShared;
  piece.is_resident = piece.is_loaded = false;
  disk_.bytes_written += piece.bytes * !is_mapping;
  add(piece);
  return true;
}

bool DryMover::read(std::span<char> pages) noexcept {
  disk_.reading.note(pages.size(), spend(pages.size(), paces_.reading));
  return true;
}

void DryMover::release(const Pieces& pieces, bool) noexcept {
  for (Piece* const piece : pieces) {
    spend(piece->bytes * piece->is_loaded, paces_.releasing);
    set_resident(*piece, false);
  }
}

void DryMover::write_out(const Pieces& pieces, bool) {
  for (Piece* const piece : pieces) {
    disk_.writing.note(piece->bytes, spend(piece->bytes, paces_.writing));
    disk_.bytes_written += piece->bytes;
    set_state(*piece, piece->needs_sharing ? Backing::kShared : Backing::kPrivate, false);
  }
}

void DryMover::share(const Pieces& pieces, bool) {
  for (Piece* const piece : pieces) {
    piece->needs_sharing = true;
    set_state(*piece, Backing::kShared, false);
  }
}

void DryMover::pull(const Pieces& pieces) {
  for (Piece* const piece : pieces) {
    disk_.pulling.note(piece->bytes, spend(piece->bytes, paces_.pulling));
    set_state(*piece, Backing::kMemory, true);
  }
}

}  // namespace memstow::forecast

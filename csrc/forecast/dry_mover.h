#pragma once

#include "forecast/paces.h"
#include "offload/mover.h"

namespace memstow::forecast {

// Keeps a mover's counts and adds up its time, but touches no page and no file.
class DryMover final : public offload::Mover {
 public:
  DryMover(Heap& heap, offload::Disk& disk, const Paces& paces)
      : Mover(heap, disk), paces_(paces) {}

  void remove(offload::Piece& piece) noexcept override { count(piece, -1); }
  bool start_in_file(offload::Piece& piece) noexcept override;
  bool read(std::span<char> pages) noexcept override;
  void release(const offload::Pieces& pieces, bool must_uncache) noexcept override;
  void write_out(const offload::Pieces& pieces, bool must_reach_disk) override;
  void share(const offload::Pieces& pieces, bool must_reach_disk) override;
  void pull(const offload::Pieces& pieces) override;
  void freeze(offload::Piece&) noexcept override {}

  double seconds = 0;
  // While this is set, a block that starts in a file is taken to be mapped from one of the user's.
  bool is_mapping = false;

 private:
  double spend(std::size_t bytes, const Pace& pace);

  const Paces paces_;
};

}  // namespace memstow::forecast

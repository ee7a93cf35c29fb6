#include "forecast/paces.h"

#include <algorithm>
#include <array>
#include <thread>

#include "device/host_device.h"
#include "offload/mover.h"

namespace memstow::forecast {
namespace {

constexpr std::size_t kProbeBytes = 32 * MiB, kRounds = 5;

constexpr std::array kMoves{&Paces::faulting, &Paces::writing, &Paces::reading, &Paces::releasing,
                            &Paces::pulling};

// The seconds that each of those moves took for one piece, in each round.
using Samples = std::array<std::vector<double>, kMoves.size()>;

bool time_moves(Heap& heap, offload::Mover& mover, std::size_t piece_bytes, Samples& samples) {
  using offload::Piece;
  char* const data = static_cast<char*>(heap.allocate({kProbeBytes, kPageBytes, Use::kDense}));
  // A program's blocks do not start at huge pages, so one's worth of each piece has small ones.
  offload::map_blank(data, kProbeBytes, /*is_huge=*/true);
  std::vector<Piece> pieces(kProbeBytes / piece_bytes);
  for (std::size_t index = 0; index < pieces.size(); ++index) {
    pieces[index].data = data + index * piece_bytes, pieces[index].bytes = piece_bytes;
    offload::map_blank(pieces[index].data, std::min(piece_bytes, kPageBytes), /*is_huge=*/false);
  }
  const auto time = [&](Pace Paces::* pace, auto move) {
    const Clock::time_point start = Clock::now();
    for (Piece& piece : pieces) move(piece);
    const auto index = std::size_t(std::ranges::find(kMoves, pace) - kMoves.begin());
    samples[index].push_back(offload::seconds_since(start) / static_cast<double>(pieces.size()));
  };
  const auto read = [&](Piece& piece) { piece.is_loaded = mover.read({piece.data, piece.bytes}); };
  time(&Paces::faulting, [](Piece& piece) {
    for (std::size_t at = 0; at < piece.bytes; at += system_page_bytes()) piece.data[at] = 1;
  });
  time(&Paces::writing, [&](Piece& piece) { mover.write_out({&piece}, false); });
  const bool has_written = std::ranges::all_of(pieces, &Piece::is_in_file);
  if (has_written) {
    time(&Paces::reading, read);
    time(&Paces::releasing, [&](Piece& piece) { mover.release({&piece}, false); });
    std::ranges::for_each(pieces, read);
    time(&Paces::pulling, [&](Piece& piece) { mover.pull({&piece}); });
  }
  for (Piece& piece : pieces) mover.remove(piece);
  heap.deallocate(data);
  return has_written;
}

}  // namespace

double Pace::seconds_for(std::size_t bytes) const {
  std::size_t above = 0;
  while (above + 1 < kSizes.size() && kSizes[above] < bytes) ++above;
  const std::size_t lower_bytes = above ? kSizes[above - 1] : 0;
  const double lower_seconds = above ? seconds[above - 1] : 0;
  const double share = double(bytes - lower_bytes) / double(kSizes[above] - lower_bytes);
  return lower_seconds + std::max(0.0, seconds[above] - lower_seconds) * share;
}

std::optional<Paces> measure_paces(const std::vector<std::string>& folders) {
  // A pause needs the signal handler that glibc installs along with the first thread.
  std::thread([] {}).join();
  HostDevice device;
  Heap heap(device);
  offload::Disk disk;
  disk.set_folders(folders);
  offload::Mover mover(heap, disk);
  Paces paces;
  for (std::size_t size = 0; size < Pace::kSizes.size(); ++size) {
    Samples samples;
    for (std::size_t round = 0; round < kRounds; ++round) {
      if (!time_moves(heap, mover, Pace::kSizes[size], samples)) return std::nullopt;
    }
    for (std::size_t index = 0; index < kMoves.size(); ++index) {
      std::vector<double>& seconds = samples[index];
      std::ranges::sort(seconds);
      (paces.*kMoves[index]).seconds[size] = seconds[kRounds / 2];
    }
  }
  return paces;
}

}  // namespace memstow::forecast

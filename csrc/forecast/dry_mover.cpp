#include "forecast/dry_mover.h"

#include <cstring>

#include "device/host_device.h"
#include "manager/device_allocator.h"

namespace memstow::forecast {

using offload::Backing;
using offload::Piece;
using offload::Pieces;

std::optional<Paces> measure_paces(const std::vector<std::string>& folders) {
  constexpr std::size_t kPieceBytes = 2 * MiB, kPieces = 16, kRounds = 5;
  HostDevice device;
  DeviceAllocator allocator(device);
  offload::Disk disk;
  disk.set_folders(folders);
  offload::Mover mover(allocator.heap(), disk);
  std::array<std::vector<double>, 5> samples;
  for (std::size_t round = 0; round < kRounds; ++round) {
    const Request request{kPieces * kPieceBytes, kPageBytes, Use::kDense};
    char* const data = static_cast<char*>(allocator.heap().allocate(request));
    std::vector<Piece> pieces(kPieces);
    for (std::size_t index = 0; index < kPieces; ++index) {
      pieces[index].data = data + index * kPieceBytes, pieces[index].bytes = kPieceBytes;
    }
    auto sample = samples.begin();
    const auto time = [&](auto move) {
      const Clock::time_point start = Clock::now();
      for (Piece& piece : pieces) move(piece);
      sample++->push_back(offload::seconds_since(start) / static_cast<double>(request.bytes));
    };
    time([](Piece& piece) {
      for (std::size_t at = 0; at < piece.bytes; at += system_page_bytes()) piece.data[at] = 1;
    });
    time([&](Piece& piece) { mover.write_out({&piece}, false); });
    const bool has_failed = !std::ranges::all_of(pieces, &Piece::is_in_file);
    time([&](Piece& piece) { mover.read({piece.data, piece.bytes}); });
    time([&](Piece& piece) { mover.release({&piece}, false); });
    for (Piece& piece : pieces) piece.is_loaded = mover.read({piece.data, piece.bytes});
    time([&](Piece& piece) { mover.pull({&piece}); });
    for (Piece& piece : pieces) mover.remove(piece);
    allocator.heap().deallocate(data);
    if (has_failed) return std::nullopt;
  }
  const auto median = [&](std::size_t index) {
    std::ranges::sort(samples[index]);
    return samples[index][kRounds / 2];
  };
  return Paces{median(1), median(2), median(3), median(4), median(0)};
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

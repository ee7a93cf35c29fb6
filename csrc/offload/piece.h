#pragma once

#include "offload/page_file.h"
#include "offload/use_order.h"

namespace memstow::offload {

// A block moves in pieces of at most this size, so that one can be partly resident.
inline constexpr std::size_t kMostPieceBytes = 8 * MiB;

// Where a block came from.
enum class Origin : std::uint8_t {
  kHeap,
  kMalloc,  // a tensor that is older than the hook
  kMapped,  // a private mapping of one of the user's files
};

// What is mapped at a piece's addresses.
enum class Backing : std::uint8_t {
  kHeap,    // the heap's own pages: it has never moved
  kMemory,  // other anonymous memory
  // A file, privately. A write makes a page of the process's own, which the kernel can point out.
  // So the file never changes under a forked child, and a clean piece leaves without a write.
  kPrivate,
  // A file, shared. The kernel can page it out whatever is written, but each first write is slow.
  kShared,
};

// Whole system pages of one block. They keep their addresses wherever their bytes are.
struct Piece : Uses {
  bool is_in_file() const { return backing == Backing::kPrivate || backing == Backing::kShared; }
  // Whether leaving takes a write.
  bool is_dirty() const { return backing != Backing::kPrivate || is_changed; }

  char* data = nullptr;
  std::size_t bytes = 0;
  Origin origin = Origin::kHeap;
  Backing backing = Backing::kHeap;
  // Whether it counts against the limit. One that does not is still valid, but slow to touch.
  bool is_resident = true;
  // Whether a resident piece's pages have been read.
  bool is_loaded = true;
  // Whether it was read ahead, and has not been used since.
  bool is_awaited = false;
  // Whether it has left again like that. It is then not read ahead until it has been used.
  bool was_read_in_vain = false;
  // Whether it was found written to since it was last mapped or copied.
  bool is_changed = false;
  // Whether it may be written to while it is offloaded, so that it must leave as kShared.
  bool needs_sharing = false;
  // Whether its extent may have bytes that have not reached the disk yet.
  bool is_unconfirmed = false;
  // Not zero while it waits to be written in the background.
  std::uint64_t ticket = 0;
  // Its bytes in a file of ours, or else in the user's.
  std::shared_ptr<Extent> extent;
  std::shared_ptr<Descriptor> source;
  std::size_t source_offset = 0;
};

using Pieces = std::vector<Piece*>;

}  // namespace memstow::offload

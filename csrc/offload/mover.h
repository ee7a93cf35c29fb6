#pragma once

#include <span>

#include "alloc/heap/heap.h"
#include "device/cuda_driver.h"
#include "offload/disk.h"
#include "offload/piece.h"

namespace memstow::offload {

inline double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// Changes what is behind a piece's addresses, and keeps count. It decides nothing.
//
// Whatever reads a piece's bytes and then replaces its pages does both in one Pause, and the old
// pages go only after the new ones are whole. A move that fails leaves its piece as it was. Not
// thread-safe, except for read().
//
// The report's forecast overrides the moves that a pager without threads makes.
class Mover {
 public:
  Mover(Heap& heap, Disk& disk);
  virtual ~Mover() = default;

  void add(Piece& piece) noexcept { count(piece, 1); }
  // Gives the addresses back to their owner, for a block that is being freed.
  virtual void remove(Piece& piece) noexcept;
  void set_resident(Piece& piece, bool is_resident) noexcept;

  // For a block that the heap has made with Use::kInFile.
  void start_in_memory(Piece& piece) noexcept;
  virtual bool start_in_file(Piece& piece) noexcept;

  // Reads a file's pages into their mapping. False if the file cannot be read.
  virtual bool read(std::span<char> pages) noexcept { return populate(pages.data(), pages.size()); }
  // Takes the pages of pieces in files out of the process. It finds and skips changed ones.
  virtual void release(const Pieces& pieces, bool must_uncache) noexcept;
  // Copies pieces to a file while the other threads wait.
  virtual void write_out(const Pieces& pieces, bool must_reach_disk);
  // Lets the kernel page these pieces out while they are being written to.
  virtual void share(const Pieces& pieces, bool must_reach_disk);
  // Copies pieces from their files to memory.
  virtual void pull(const Pieces& pieces);

  // A piece that has been written to an extent from a copy, while the program went on.
  struct Written {
    Piece* piece;
    std::shared_ptr<Extent> extent;
    const char* copy;
  };
  std::shared_ptr<Extent> take_extent(const Piece& piece, bool must_reach_disk) noexcept;
  // Offloads those that still equal their copies.
  void commit(std::span<const Written> written);

  // Makes a shared piece private, so that it and a forked child do not see each other's writes.
  virtual void freeze(Piece& piece) noexcept;
  void after_fork_in_child() noexcept { page_map_.reset(), peak_offloaded_bytes_ = 0; }

  bool has_own_pages(const Piece& piece) {
    return page_map().has_own_pages(piece.data, piece.bytes);
  }
  // Whether a piece has never been written to, and so holds zeros and takes no memory.
  bool is_blank(const Piece& piece) { return !piece.is_in_file() && !has_own_pages(piece); }
  // Such a piece must keep its pages. The kernel does not count them as pinned.
  bool is_registered_with_gpu(const Piece& piece) const {
    return driver && driver->knows(piece.data, piece.bytes);
  }
  bool can_find_changes() { return page_map().is_available(); }
  bool can_write() const { return !disk_.has_error() && Clock::now() >= next_pause_; }

  std::size_t offloaded_bytes() const { return offloaded_bytes_; }
  std::size_t peak_offloaded_bytes() const { return peak_offloaded_bytes_; }
  // The resident bytes that are in the page cache, which the system counts as free.
  std::size_t cached_bytes() const { return cached_bytes_; }
  std::size_t pieces_in_files() const { return pieces_in_files_; }
  bool has_shared_pieces() const { return shared_pieces_ > 0; }

  const cuda::Driver* driver = nullptr;

 protected:
  void count(const Piece& piece, int sign) noexcept;
  void set_state(Piece& piece, Backing backing, bool is_resident) noexcept;

  Heap& heap_;
  Disk& disk_;

 private:
  struct Move {
    Piece* piece;
    Backing backing;
    std::shared_ptr<Extent> extent;
    Mapping mapping;
    const char* copy = nullptr;
    bool is_blank = false, is_done = false;
    int error = 0;
  };

  const PageMap& page_map() { return page_map_ ? *page_map_ : page_map_.emplace(); }
  void plan_move(std::vector<Move>& moves, Piece& piece, std::shared_ptr<Extent> extent);
  template <typename Prepare>
  void replace(std::vector<Move>& moves, Prepare prepare) noexcept;
  template <typename Work>
  void in_pause(Work work) noexcept;
  bool has_spare_mappings(const Piece& piece) noexcept;

  std::optional<PageMap> page_map_;
  std::size_t offloaded_bytes_ = 0, peak_offloaded_bytes_ = 0, cached_bytes_ = 0;
  std::size_t pieces_in_files_ = 0, shared_pieces_ = 0, moved_pieces_ = 0;
  std::size_t most_moved_pieces_ = 0;
  Clock::time_point next_pause_;
  int failed_pauses_ = 0;
};

}  // namespace memstow::offload

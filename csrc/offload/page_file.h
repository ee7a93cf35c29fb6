#pragma once

#include <memory>
#include <string>
#include <vector>

#include "alloc/allocator.h"
#include "alloc/heap/extents.h"
#include "offload/forks.h"
#include "offload/mappings.h"

namespace memstow::offload {

class PageFile;

// A range of a PageFile, whose space on the disk is reserved. It returns to the file when it dies,
// which must happen under the lock that guards the file.
struct Extent {
  Extent(std::shared_ptr<PageFile> of, Run offsets);
  Extent(const Extent&) = delete;
  ~Extent();

  Mapping map(bool is_shared) const noexcept;
  // Whether it may be written to. A forked child must go on seeing what it inherited.
  bool is_writable() const noexcept;

  // These need no lock. Those with a result return 0, or an errno.
  // `must_reach_disk` makes it wait for the disk, and leave nothing in the page cache.
  int write(const char* data, bool must_reach_disk) const noexcept;
  int flush() const noexcept;
  void uncache() const noexcept;

  const std::shared_ptr<PageFile> file;
  const Run run;
  // The children of this fork and later ones have it too.
  const std::uint64_t first_fork;
  bool was_mapped_shared = false;

 private:
  int flush(const Descriptor& own) const noexcept;
};

// A file with no name, so that nothing is left even after a kill. Not thread-safe.
//
// A *direct* file is written past the page cache, which takes no memory and little CPU. The kernel
// cannot keep that coherent with writes through a mapping, so such a file is only mapped privately.
class PageFile : public std::enable_shared_from_this<PageFile> {
 public:
  // These two throw std::system_error.
  PageFile(const std::string& folder, bool is_direct, const Forks& forks);
  std::shared_ptr<Extent> take(std::size_t bytes, bool is_zeroed);

  const std::string& folder() const { return folder_; }
  ino_t inode() const { return inode_; }
  bool is_direct() const { return is_direct_; }
  // These two need no lock. The second returns the errno of a write that failed after it returned.
  void start_writing() const noexcept;
  int take_late_error() noexcept;
  // Takes back the extents that only forked children had, if those have ended.
  void collect() noexcept;

 private:
  friend Extent;
  struct Inherited {
    Run run;
    std::uint64_t first_fork, end_fork;
  };

  bool is_own() const noexcept;
  Descriptor reopen(int flags = 0) const noexcept;
  int reserve(Run run) const noexcept;
  int clear(Run run) const noexcept;
  void give_back(Run run) noexcept;

  const std::string folder_;
  const Forks& forks_;
  const pid_t owner_;
  const bool is_direct_;
  Descriptor file_, direct_file_;
  // On overlayfs, as in Docker, sync_file_range() does nothing.
  bool is_on_overlay_ = false;
  Clock::time_point last_sync_ = Clock::now();
  ino_t inode_ = 0;
  Extents extents_;
  std::size_t size_ = 0;
  std::vector<Inherited> of_children_;
};

}  // namespace memstow::offload

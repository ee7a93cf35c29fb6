#pragma once

#include <optional>

#include "offload/page_file.h"

namespace memstow::offload {

// Seconds for each byte, as measured lately.
class Pace {
 public:
  explicit Pace(double guess) : seconds_(guess * kWeightOfGuess), bytes_(kWeightOfGuess) {}
  double seconds_per_byte() const { return seconds_ / bytes_; }
  void note(std::size_t bytes, double seconds) {
    const double kept = kMemoryBytes / (kMemoryBytes + static_cast<double>(bytes));
    seconds_ = seconds_ * kept + seconds, bytes_ = bytes_ * kept + static_cast<double>(bytes);
  }

 private:
  static constexpr double kWeightOfGuess = 32 * MiB, kMemoryBytes = 512 * MiB;
  double seconds_, bytes_;
};

struct DiskError {
  // In the order of `_MESSAGES` in runtime/_paging.py.
  enum Kind : int { kCannotWrite, kCannotRead, kMayHaveLostWrites, kCannotPause, kTooManyMappings };
  Kind kind;
  int number;
  std::string folder;
};

// The files that hold offloaded pages, how fast they are, and what has gone wrong. Not thread-safe.
class Disk {
 public:
  // It uses the first of these that has room.
  void set_folders(std::vector<std::string> folders);

  // Null on failure, which is then the error.
  std::shared_ptr<Extent> take(std::size_t bytes, bool is_direct, bool is_zeroed) noexcept;
  // Keeps an extent for as long as someone else's mapping has it at this address.
  void abandon(char* data, std::shared_ptr<Extent> extent) noexcept;
  // Takes back the space that forked children and other mappings no longer need.
  void collect();
  // The files that are written through the page cache.
  std::vector<std::shared_ptr<PageFile>> cached_files() const;

  // After an error nothing is written, until someone has taken it.
  bool has_error() const { return error_.has_value(); }
  void fail(DiskError::Kind kind, int number) noexcept;
  std::optional<DiskError> take_error() { return std::exchange(error_, std::nullopt); }

  bool has_children() const { return forks_.has_children(0, forks_.count()); }
  void before_fork(bool is_paging) noexcept { forks_.before_fork(is_paging || !files_.empty()); }
  void after_fork_in_parent() noexcept { forks_.after_fork_in_parent(); }
  void after_fork_in_child() noexcept;

  // The last is that of copying a piece back to new memory.
  Pace reading{0.5e-9}, writing{1e-9}, pulling{0.5e-9};
  std::uint64_t bytes_read = 0, bytes_written = 0;

 private:
  PageFile& file_in(const std::string& folder, bool is_direct);

  std::vector<std::string> folders_;
  Forks forks_;
  std::vector<std::shared_ptr<PageFile>> files_;
  std::vector<std::pair<char*, std::shared_ptr<Extent>>> abandoned_;
  std::optional<DiskError> error_;
};

}  // namespace memstow::offload

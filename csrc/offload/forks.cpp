#include "offload/forks.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <cstdio>
#include <new>

namespace memstow::offload {
namespace {

struct flock bytes_to_lock(std::uint64_t first, std::uint64_t end) {
  struct flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_start = static_cast<off_t>(first);
  lock.l_len = static_cast<off_t>(end - first);
  return lock;
}

}  // namespace

bool Forks::has_children(std::uint64_t first, std::uint64_t end) const noexcept {
  if (first >= end) return false;
  if (first < unknown_end_) return true;
  if (!locks_) return false;
  struct flock lock = bytes_to_lock(first, end);
  return fcntl(locks_.get(), F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

void Forks::before_fork(bool must_follow) noexcept {
  const std::uint64_t number = count_++;
  if (!must_follow) return;
  if (!locks_) locks_ = Descriptor(memfd_create("memstow-forks", MFD_CLOEXEC));
  char path[32];
  std::snprintf(path, sizeof path, "/proc/self/fd/%d", locks_.get());
  struct flock lock = bytes_to_lock(number, count_);
  if (const Descriptor own(open(path, O_RDWR | O_CLOEXEC));
      own && fcntl(own.get(), F_OFD_SETLK, &lock) == 0) {
    token_ = Mapping::of_file(own.get(), 0, 1, /*is_shared=*/true);
  }
  if (!token_ || !has_children(number, count_)) unknown_end_ = count_;
}

void Forks::after_fork_in_child() noexcept {
  new (&token_) Mapping;
  locks_ = Descriptor();
  unknown_end_ = 0;
}

}  // namespace memstow::offload

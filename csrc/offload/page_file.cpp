#include "offload/page_file.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <system_error>

#include "device/host_memory.h"

namespace memstow::offload {
namespace {

constexpr std::size_t kMostFileBytes = std::size_t{1} << 46;

off_t start_of(Run run) { return static_cast<off_t>(run.first); }
off_t length_of(Run run) { return static_cast<off_t>(run.size()); }

Descriptor open_nameless(const std::string& folder) {
  Descriptor file(open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600));
  if (file) return file;
  // Some file systems, such as NFS, cannot make a file without a name.
  std::string path = folder + "/memstow-XXXXXX";
  file = Descriptor(mkostemp(path.data(), O_CLOEXEC));
  if (!file) throw std::system_error(errno, std::generic_category());
  unlink(path.c_str());
  return file;
}

int write_all(int file, const char* data, Run run) noexcept {
  while (!run.empty()) {
    const ssize_t count = pwrite(file, data, run.size(), start_of(run));
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return count < 0 ? errno : EIO;
    data += count, run.first += static_cast<std::size_t>(count);
  }
  return 0;
}

}  // namespace

PageFile::PageFile(const std::string& folder, bool is_direct, const Forks& forks)
    : folder_(folder),
      forks_(forks),
      owner_(getpid()),
      is_direct_(is_direct),
      file_(open_nameless(folder)),
      extents_({0, kMostFileBytes}, system_page_bytes()) {
  // On btrfs, a reservation holds only for a file that is overwritten in place.
  if (int flags = 0; ioctl(file_.get(), FS_IOC_GETFLAGS, &flags) == 0) {
    flags |= FS_NOCOW_FL;
    ioctl(file_.get(), FS_IOC_SETFLAGS, &flags);
  }
  struct stat status{};
  fstat(file_.get(), &status);
  inode_ = status.st_ino;
  struct statfs system{};
  is_on_overlay_ = fstatfs(file_.get(), &system) == 0 && system.f_type == OVERLAYFS_SUPER_MAGIC;
  if (is_direct) direct_file_ = reopen(O_DIRECT);
}

Descriptor PageFile::reopen(int flags) const noexcept {
  char path[32];
  std::snprintf(path, sizeof path, "/proc/self/fd/%d", file_.get());
  return Descriptor(open(path, O_WRONLY | O_CLOEXEC | flags));
}

bool PageFile::is_own() const noexcept { return getpid() == owner_; }

std::shared_ptr<Extent> PageFile::take(std::size_t bytes, bool is_zeroed) {
  // A child that has only just ended may have left room.
  if (!of_children_.empty() && !forks_.has_children(0, forks_.count())) collect();
  const std::optional<Run> run = extents_.take(bytes, system_page_bytes());
  if (!run) throw std::system_error(EFBIG, std::generic_category());
  auto extent = std::make_shared<Extent>(shared_from_this(), *run);
  const bool is_used = run->first < size_;
  size_ = std::max(size_, run->end);
  int error = is_zeroed && is_used ? clear(*run) : reserve(*run);
  // A direct file needs no reservation, since each write to it says whether it has worked.
  if (error == EOPNOTSUPP) {
    error = is_direct_ ? 0 : extent->write(std::vector<char>(bytes).data(), false);
  }
  if (error) throw std::system_error(error, std::generic_category());
  return extent;
}

// A write through a mapping that found the disk full would kill the process.
int PageFile::reserve(Run run) const noexcept {
  int error = 0;
  do {
    // Not posix_fallocate(), whose stand-in for file systems that lack this reads and writes.
    error = fallocate(file_.get(), 0, start_of(run), length_of(run)) ? errno : 0;
  } while (error == EINTR);
  return error;
}

// Makes a range read as zeros, and spares the disk what has not been written yet.
int PageFile::clear(Run run) const noexcept {
  const int mode = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
  return fallocate(file_.get(), mode, start_of(run), length_of(run)) ? errno : reserve(run);
}

void PageFile::give_back(Run run) noexcept {
  extents_.give_back(run.first);
  // The file shrinks only by large steps, since most extents are taken again in the next step.
  if (const std::size_t top = extents_.top(); top <= size_ / 8) {
    if (ftruncate(file_.get(), static_cast<off_t>(top)) == 0) size_ = top;
  }
}

void PageFile::collect() noexcept {
  std::erase_if(of_children_, [&](const Inherited& each) {
    if (forks_.has_children(each.first_fork, each.end_fork)) return false;
    give_back(each.run);
    return true;
  });
}

void PageFile::start_writing() const noexcept {
  // On dirty pages, the advice starts the writing too, but it also drops clean ones.
  is_on_overlay_ ? posix_fadvise(file_.get(), 0, 0, POSIX_FADV_DONTNEED)
                 : sync_file_range(file_.get(), 0, 0, SYNC_FILE_RANGE_WRITE);
}

int PageFile::take_late_error() noexcept {
  if (is_on_overlay_) {
    // Only a sync can tell there. The kernel would write the pages about this often anyway.
    if (Clock::now() < last_sync_ + std::chrono::seconds(30)) return 0;
    last_sync_ = Clock::now();
    return fdatasync(file_.get()) ? errno : 0;
  }
  // The range lies past the end, so this waits for nothing.
  const int failed = sync_file_range(file_.get(), kMostFileBytes, 1, SYNC_FILE_RANGE_WAIT_BEFORE);
  return failed && errno != ENOSYS && errno != EINVAL ? errno : 0;
}

Extent::Extent(std::shared_ptr<PageFile> of, Run offsets)
    : file(std::move(of)), run(offsets), first_fork(file->forks_.count()) {}

Extent::~Extent() {
  if (!file->is_own()) return;
  if (is_writable()) {
    if (was_mapped_shared) file->clear(run);
    file->give_back(run);
    return;
  }
  try {
    file->of_children_.push_back({run, first_fork, file->forks_.count()});
  } catch (const std::bad_alloc&) {
    // It is never used again, which is safe.
  }
}

bool Extent::is_writable() const noexcept {
  return file->is_own() && !file->forks_.has_children(first_fork, file->forks_.count());
}

Mapping Extent::map(bool is_shared) const noexcept {
  return Mapping::of_file(file->file_.get(), run.first, run.size(), is_shared);
}

int Extent::write(const char* data, bool must_reach_disk) const noexcept {
  if (must_reach_disk && file->direct_file_) {
    // Some file systems open such a file, and then refuse to write to it.
    if (const int error = write_all(file->direct_file_.get(), data, run); error != EINVAL) {
      return error;
    }
  }
  if (!must_reach_disk && !file->is_direct_) return write_all(file->file_.get(), data, run);
  // Each descriptor hears of an error once, so a shared one could lose it to another thread.
  const Descriptor own = file->reopen();
  const int error = own ? write_all(own.get(), data, run) : errno;
  return error ? error : flush(own);
}

int Extent::flush() const noexcept {
  const Descriptor own = file->reopen();
  return own ? flush(own) : errno;
}

int Extent::flush(const Descriptor& own) const noexcept {
  const int all = SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
  if (file->is_on_overlay_ ? fdatasync(own.get())
                           : sync_file_range(own.get(), start_of(run), length_of(run), all)) {
    return errno;
  }
  uncache();
  return 0;
}

void Extent::uncache() const noexcept {
  posix_fadvise(file->file_.get(), start_of(run), length_of(run), POSIX_FADV_DONTNEED);
}

}  // namespace memstow::offload

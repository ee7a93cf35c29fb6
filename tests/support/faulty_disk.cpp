// Preloaded into a program, this fails one chosen operation on its nameless files.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdarg>
#include <cstring>

namespace {

std::atomic<long> calls_left = -1;
char chosen_name[32];

bool is_nameless(int file) {
  struct stat status{};
  return fstat(file, &status) == 0 && S_ISREG(status.st_mode) && status.st_nlink == 0;
}

bool fails(const char* name, int error) {
  if (calls_left < 0 || std::strcmp(name, chosen_name) != 0 || calls_left-- != 0) return false;
  errno = error;
  return true;
}

}  // namespace

#define REAL(name) reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))

// They are looked up at once, since dlsym() takes locks that a paused thread may hold.
static const auto real_open = REAL(open);
static const auto real_pwrite = REAL(pwrite);
static const auto real_fallocate = REAL(fallocate);
static const auto real_sync_file_range = REAL(sync_file_range);
static const auto real_madvise = REAL(madvise);
static const auto real_mmap = REAL(mmap);

extern "C" {

void fail_after(const char* name, long calls) {
  calls_left = -1;
  std::strncpy(chosen_name, name, sizeof chosen_name - 1);
  calls_left = calls;
}

bool has_failed() { return calls_left < 0; }

int open(const char* path, int flags, ...) {
  va_list more;
  va_start(more, flags);
  const int mode = va_arg(more, int);
  va_end(more);
  if ((flags & O_TMPFILE) == O_TMPFILE && fails("open", EOPNOTSUPP)) return -1;
  return (real_open ? real_open : REAL(open))(path, flags, mode);
}

ssize_t pwrite(int file, const void* data, size_t bytes, off_t offset) {
  if (!is_nameless(file)) return real_pwrite(file, data, bytes, offset);
  if (fails("pwrite", EIO)) return -1;
  return real_pwrite(file, data, fails("short pwrite", 0) ? 4096 : bytes, offset);
}

int fallocate(int file, int mode, off_t offset, off_t bytes) {
  if (is_nameless(file) && (fails("fallocate", ENOSPC) || fails("no fallocate", EOPNOTSUPP))) {
    return -1;
  }
  return real_fallocate(file, mode, offset, bytes);
}

int sync_file_range(int file, off64_t offset, off64_t bytes, unsigned flags) {
  const bool reports_errors = flags & SYNC_FILE_RANGE_WAIT_BEFORE;
  if (reports_errors && is_nameless(file) && fails("sync_file_range", EIO)) return -1;
  return real_sync_file_range(file, offset, bytes, flags);
}

int madvise(void* data, size_t bytes, int advice) noexcept {
  constexpr int kPopulateRead = 22;
  if (advice == kPopulateRead && fails("read", EFAULT)) return -1;
  return (real_madvise ? real_madvise : REAL(madvise))(data, bytes, advice);
}

void* mmap(void* at, size_t bytes, int access, int flags, int file, off_t offset) noexcept {
  if (file >= 0 && bytes > 4096 && is_nameless(file) && fails("mmap", ENOMEM)) return MAP_FAILED;
  return (real_mmap ? real_mmap : REAL(mmap))(at, bytes, access, flags, file, offset);
}
}

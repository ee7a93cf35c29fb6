#include "offload/mappings.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <fstream>

#include "device/device.h"
#include "device/host_memory.h"

// From Linux 5.14, and missing from older C libraries.
#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#define MADV_POPULATE_WRITE 23
#endif

namespace memstow::offload {
namespace {

constexpr int kReadWrite = PROT_READ | PROT_WRITE;
constexpr std::size_t kPagesAtOnce = 512;

std::uintptr_t number_of(const char* address) { return reinterpret_cast<std::uintptr_t>(address); }

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

Mapping::Mapping(void* data, std::size_t bytes)
    : data_(data == MAP_FAILED ? nullptr : static_cast<char*>(data)), bytes_(bytes) {}

Mapping::~Mapping() {
  if (data_) munmap(data_, bytes_);
}

Mapping Mapping::of_memory(const char* target, std::size_t bytes) noexcept {
  void* const wide =
      mmap(nullptr, bytes + kPageBytes, kReadWrite, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (wide == MAP_FAILED) return {};
  char* const first = static_cast<char*>(wide);
  const std::size_t skipped = (number_of(target) - number_of(first)) % kPageBytes;
  if (skipped) munmap(first, skipped);
  munmap(first + skipped + bytes, kPageBytes - skipped);
  madvise(first + skipped, bytes, MADV_HUGEPAGE);
  madvise(first + skipped, bytes, MADV_POPULATE_WRITE);
  return {first + skipped, bytes};
}

Mapping Mapping::of_file(int file, std::size_t offset, std::size_t bytes, bool is_shared) noexcept {
  const int flags = is_shared ? MAP_SHARED : MAP_PRIVATE | MAP_NORESERVE;
  return {mmap(nullptr, bytes, kReadWrite, flags, file, static_cast<off_t>(offset)), bytes};
}

bool Mapping::move_to(char* target) noexcept {
  if (mremap(data_, bytes_, bytes_, MREMAP_MAYMOVE | MREMAP_FIXED, target) != target) return false;
  data_ = nullptr;
  return true;
}

bool map_blank(char* data, std::size_t bytes, bool is_huge) noexcept {
  if (mmap(data, bytes, kReadWrite, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != data) {
    return false;
  }
  madvise(data, bytes, is_huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
  return true;
}

bool populate(char* data, std::size_t bytes) noexcept {
  if (madvise(data, bytes, MADV_POPULATE_READ) == 0) return true;
  if (errno != EINVAL) return errno != EFAULT && errno != EHWPOISON;
  // An older kernel reads no more than its read-ahead for each such call.
  constexpr std::size_t kStep = 128 * KiB;
  for (std::size_t done = 0; done < bytes; done += kStep) {
    madvise(data + done, std::min(kStep, bytes - done), MADV_WILLNEED);
  }
  return true;
}

std::size_t cached_bytes(char* data, std::size_t bytes) noexcept {
  const std::size_t page = system_page_bytes();
  std::size_t cached = 0;
  for (std::size_t done = 0; done < bytes; done += kPagesAtOnce * page) {
    unsigned char flags[kPagesAtOnce] = {};
    mincore(data + done, std::min(kPagesAtOnce * page, bytes - done), flags);
    for (const unsigned char flag : flags) cached += (flag & 1) * page;
  }
  return cached;
}

PageMap::PageMap() : file_(open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC)) {}

bool PageMap::has_own_pages(const char* data, std::size_t bytes) const noexcept {
  constexpr std::uint64_t kPresentOrSwapped = std::uint64_t{3} << 62;
  constexpr std::uint64_t kOfFile = std::uint64_t{1} << 61;
  const std::size_t page = system_page_bytes(), end = (number_of(data) + bytes) / page;
  for (std::size_t first = number_of(data) / page; first < end; first += kPagesAtOnce) {
    std::uint64_t entries[kPagesAtOnce];
    const std::size_t count = std::min(kPagesAtOnce, end - first), size = count * sizeof *entries;
    const auto offset = static_cast<off_t>(first * sizeof *entries);
    if (pread(file_.get(), entries, size, offset) != static_cast<ssize_t>(size)) return true;
    const auto is_own = [](std::uint64_t each) {
      return (each & kPresentOrSwapped) && !(each & kOfFile);
    };
    if (std::any_of(entries, entries + count, is_own)) return true;
  }
  return false;
}

ResidentSet read_resident_set() {
  std::int64_t size = 0, resident = 0, of_files = 0;
  std::ifstream("/proc/self/statm") >> size >> resident >> of_files;
  const auto page = static_cast<std::int64_t>(system_page_bytes());
  return {(resident - of_files) * page, of_files * page};
}

std::vector<FileMapping> read_file_mappings() {
  std::vector<FileMapping> mappings;
  std::ifstream lines("/proc/self/maps");
  for (std::string line; getline(lines, line);) {
    FileMapping each{};
    char access[5] = {};
    int path_at = 0;
    std::sscanf(line.c_str(), "%lx-%lx %4s %zx %*s %lu %n", &each.first, &each.end, access,
                &each.offset, &each.inode, &path_at);
    if (!each.inode || !path_at) continue;
    each.is_private_and_writable = access[1] == 'w' && access[3] == 'p';
    each.path = line.substr(static_cast<std::size_t>(path_at));
    mappings.push_back(std::move(each));
  }
  return mappings;
}

const FileMapping* mapping_at(const std::vector<FileMapping>& mappings, const char* address) {
  const auto found = std::ranges::upper_bound(mappings, number_of(address), {}, &FileMapping::end);
  return found != mappings.end() && found->first <= number_of(address) ? &*found : nullptr;
}

}  // namespace memstow::offload

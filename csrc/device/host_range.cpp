#include "device/host_range.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <string_view>

#include "device/host_memory.h"

// Missing from older C libraries.
#ifndef MAP_FIXED_NOREPLACE
#define MAP_FIXED_NOREPLACE 0x100000
#endif
#ifndef MREMAP_DONTUNMAP
#define MREMAP_DONTUNMAP 4
#endif
#ifndef MADV_COLD
#define MADV_COLD 20
#endif

namespace memstow {
namespace {

constexpr std::size_t kDefaultMaxMapCount = 65530;
using ShortText = std::array<char, 128>;

// Reads the start of a file, or returns empty text. It allocates nothing, so it works when
// addresses have run out.
ShortText read_short_file(const char* path) {
  ShortText text{};
  const int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return text;
  if (read(file, text.data(), text.size() - 1) < 0) text[0] = '\0';
  close(file);
  return text;
}

std::size_t read_number(const char* path) {
  return std::strtoull(read_short_file(path).data(), nullptr, 10);
}

bool system_has_huge_pages() {
  const ShortText text = read_short_file("/sys/kernel/mm/transparent_hugepage/enabled");
  const std::string_view modes = text.data();
  return !modes.empty() && modes.find("[never]") == modes.npos &&
         read_number("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size") == kPageBytes;
}

std::size_t default_mapping_budget() {
  const std::size_t most = read_number("/proc/sys/vm/max_map_count");
  return (most ? most : kDefaultMaxMapCount) / 4;
}

bool map_anonymous(void* wanted, std::size_t bytes, int placement) {
  void* got =
      mmap(wanted, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | placement, -1, 0);
  // Before Linux 4.17, MAP_FIXED_NOREPLACE is a mere hint.
  if (got != MAP_FAILED && got != wanted) munmap(got, bytes);
  return got == wanted;
}

}  // namespace

HostRange::HostRange(std::uintptr_t base, std::size_t page_count)
    : base_(base),
      page_count_(page_count),
      system_page_bytes_(system_page_bytes()),
      system_has_huge_pages_(system_has_huge_pages()),
      pages_(page_count + 2),
      mapping_budget_(default_mapping_budget()) {}

HostRange::~HostRange() {
  pages_.for_each_chunk([&](std::size_t first, std::size_t end) { unclaim({first, end}); });
  if (has_marker_) munmap(reinterpret_cast<void*>(base_ - system_page_bytes_), system_page_bytes_);
}

bool HostRange::map_marker() {
  has_marker_ = map_anonymous(reinterpret_cast<void*>(base_ - system_page_bytes_),
                              system_page_bytes_, MAP_FIXED_NOREPLACE);
  return has_marker_;
}

bool HostRange::map(Run pages, bool huge) noexcept {
  if (!claim(pages)) return false;
  if (!replace(pages)) {
    unmap(pages);
    return false;
  }
  const int advice = huge && system_has_huge_pages_ ? MADV_HUGEPAGE : MADV_NOHUGEPAGE;
  madvise(address(pages.first), pages.size() * kPageBytes, advice);
  set_backed(pages, true);
  update_idle_allowance();
  return true;
}

void HostRange::unmap(Run pages) noexcept {
  set_backed(pages, false);
  const bool follows_backed_page = pages.first > 0 && pages_[pages.first - 1].backed;
  if (follows_backed_page && pages_[pages.first].claimed) replace({pages.first, pages.first + 1});
  unclaim_unneeded({pages.first, pages.end + 1});
}

bool HostRange::move(Run from, std::size_t to) noexcept {
  const Run target{to, to + from.size()};
  bool moved = mapping_count_ < mapping_budget_ && claim(target);
  if (moved) {
    const std::size_t step = kernel_moves_across_mappings_ ? from.size() : 1;
    for (std::size_t done = 0; moved && done < from.size(); done += step) {
      moved = remap({from.first + done, from.first + done + step}, to + done);
    }
    if (!moved) {
      // A failed mremap may have moved some pages, or unmapped the target.
      unclaim(target);
      if (to > 0 && pages_[to - 1].backed) claim({to, to});
      unclaim_unneeded({target.end, target.end + 1});
    }
  }
  if (moved) set_backed(target, true);
  // Vacated addresses are cheaper to keep than to claim again, unless addresses are limited.
  if (moved && kernel_keeps_source_ && idle_allowance_ == kUnlimited) {
    set_backed(from, false);
  } else {
    unmap(from);
  }
  return moved;
}

bool HostRange::remap(Run from, std::size_t to) {
  const std::size_t bytes = from.size() * kPageBytes;
  const int flags = MREMAP_MAYMOVE | MREMAP_FIXED | (kernel_keeps_source_ ? MREMAP_DONTUNMAP : 0);
  if (mremap(address(from.first), bytes, bytes, flags, address(to)) == MAP_FAILED) {
    if (errno == EINVAL) kernel_keeps_source_ = false;
    if (errno == EFAULT) kernel_moves_across_mappings_ = false;
    return false;
  }
  for (std::size_t i = 1; i < from.size(); ++i)
    set_starts_mapping(to + i, pages_[from.first + i].starts_mapping);
  set_starts_mapping(to, true);
  set_starts_mapping(to + from.size(), true);
  return true;
}

bool HostRange::trim(std::size_t offset, std::size_t bytes) noexcept {
  const std::size_t page = offset / kPageBytes;
  // Without this advice, khugepaged would fill the hole again.
  if (system_has_huge_pages_) {
    if (mapping_count_ >= mapping_budget_) return false;
    madvise(address(page), kPageBytes, MADV_NOHUGEPAGE);
    set_starts_mapping(page, true);
    set_starts_mapping(page + 1, true);
  }
  void* start = reinterpret_cast<void*>(base_ + offset);
  // Splits a huge page now. Otherwise the kernel would hold all of it until memory runs short.
  madvise(start, bytes, MADV_COLD);
  return madvise(start, bytes, MADV_DONTNEED) == 0;
}

std::size_t HostRange::resident_bytes(std::size_t page) const noexcept {
  std::array<unsigned char, kPageBytes / (4 * KiB)> flags{};
  if (mincore(address(page), kPageBytes, flags.data()) != 0) return kPageBytes;
  const auto resident = std::ranges::count_if(flags, [](unsigned char flag) { return flag & 1; });
  return static_cast<std::size_t>(resident) * system_page_bytes_;
}

bool HostRange::offers_huge_pages() const noexcept {
  return system_has_huge_pages_ && prctl(PR_GET_THP_DISABLE, 0, 0, 0, 0) != 1;
}

void HostRange::finish_unmapping() noexcept {
  pages_.for_each_chunk(
      [&](std::size_t first, std::size_t end) { unclaim_unneeded({first, end}); });
}

// Unlike MADV_WIPEONFORK, this leaves no flag in the child that could wipe a grandchild's data.
bool HostRange::set_inherited(Run pages, bool inherited) noexcept {
  const int advice = inherited ? MADV_DOFORK : MADV_DONTFORK;
  return madvise(address(pages.first), pages.size() * kPageBytes, advice) == 0;
}

// Makes sure that the kernel has a mapping for `pages` and for the page after them. On failure
// `pages` are left unmapped.
bool HostRange::claim(Run pages) {
  try {
    pages_.prepare(subtract_or_zero(pages.first, 1), pages.end + 2);
  } catch (const std::bad_alloc&) {
    return false;
  }
  bool claimed = true;
  for_each_run(
      {pages.first, pages.end + 1}, [&](std::size_t i) { return claimed && !pages_[i].claimed; },
      [&](Run run) {
        claimed = map_anonymous(address(run.first), run.size() * kPageBytes, MAP_FIXED_NOREPLACE);
        if (!claimed) return;
        for (std::size_t i = run.first; i < run.end; ++i) pages_[i].claimed = true;
        claimed_count_ += run.size();
      });
  if (!claimed && !pages.empty()) unmap(pages);
  return claimed;
}

// Maps over claimed pages, which drops their memory, madvise flags and page tables in one call.
bool HostRange::replace(Run pages) {
  if (!map_anonymous(address(pages.first), pages.size() * kPageBytes, MAP_FIXED)) {
    unclaim(pages);
    return false;
  }
  for (std::size_t i = pages.first + 1; i < pages.end; ++i) set_starts_mapping(i, false);
  return true;
}

// Returns the addresses of `pages` to the kernel.
void HostRange::unclaim(Run pages) {
  for_each_run(
      pages, [&](std::size_t i) { return pages_[i].claimed; },
      [&](Run run) {
        if (munmap(address(run.first), run.size() * kPageBytes) != 0) {
          // The process is out of mappings, so the addresses stay ours.
          madvise(address(run.first), run.size() * kPageBytes, MADV_DONTNEED);
          return;
        }
        for (std::size_t i = run.first; i < run.end; ++i) {
          pages_[i].claimed = false;
          set_starts_mapping(i, false);
        }
        claimed_count_ -= run.size();
      });
}

// Unclaims the pages that are neither backed nor directly after a backed page.
void HostRange::unclaim_unneeded(Run pages) {
  const auto is_unneeded = [&](std::size_t i) {
    return pages_[i].claimed && !pages_[i].backed && !(i > 0 && pages_[i - 1].backed);
  };
  for_each_run(pages, is_unneeded, [&](Run run) { unclaim(run); });
}

void HostRange::set_backed(Run pages, bool backed) {
  for (std::size_t i = pages.first; i < pages.end; ++i) pages_[i].backed = backed;
}

void HostRange::set_starts_mapping(std::size_t page, bool starts_mapping) {
  mapping_count_ = mapping_count_ - pages_[page].starts_mapping + starts_mapping;
  pages_[page].starts_mapping = starts_mapping;
}

// Under `ulimit -v`, idle pages may hold a quarter of the addresses that others have left.
void HostRange::update_idle_allowance() {
  rlimit limit{};
  if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) {
    idle_allowance_ = kUnlimited;
    return;
  }
  const std::size_t in_use = read_number("/proc/self/statm") * system_page_bytes_;
  const std::size_t used_by_others = subtract_or_zero(in_use, claimed_count_ * kPageBytes);
  idle_allowance_ = subtract_or_zero(limit.rlim_cur, used_by_others) / 4;
}

}  // namespace memstow

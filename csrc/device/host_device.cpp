#include "device/host_device.h"

#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <random>
#include <stdexcept>

#include "device/host_range.h"

namespace memstow {
namespace {

constexpr std::uintptr_t kUserAddressEnd = std::uintptr_t{1} << 48;
constexpr int kPlacementAttempts = 8;

// The largest range of this process's addresses that has nothing mapped.
Run widest_address_gap() {
  std::ifstream maps("/proc/self/maps");
  Run widest{0, 0};
  std::uintptr_t previous_end = 0, start = 0, end = 0;
  char dash = 0;
  while (maps >> std::hex >> start >> dash >> end && start < kUserAddressEnd) {
    if (start > previous_end + widest.size()) widest = {previous_end, start};
    previous_end = end;
    maps.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return widest;
}

// The size to map for a block. It has one system page extra, because vectorised kernels may read a
// little past a tensor's end.
std::size_t mapped_bytes(std::size_t bytes) {
  return round_up(bytes, system_page_bytes()) + system_page_bytes();
}

}  // namespace

// Picks a range in the middle of the widest gap in the address space, without mapping it. Mapping
// it would count against `ulimit -v`, even a limit set later. The kernel fills a gap from its ends,
// so the middle stays free.
std::unique_ptr<AddressRange> HostDevice::reserve(std::size_t bytes) {
  std::random_device random;
  for (int attempt = 0; attempt < kPlacementAttempts; ++attempt) {
    const Run gap = widest_address_gap();
    const std::size_t quarter_pages = gap.size() / 4 / kPageBytes;
    if (quarter_pages == 0) break;
    const std::uintptr_t base =
        round_up(gap.first, kPageBytes) + (quarter_pages + random() % quarter_pages) * kPageBytes;
    auto range = std::make_unique<HostRange>(base, std::min(bytes / kPageBytes, quarter_pages));
    if (range->map_marker()) return range;
  }
  throw std::runtime_error("found no free addresses for the heap (is /proc mounted?)");
}

void* HostDevice::allocate(std::size_t bytes, std::size_t alignment, bool huge) noexcept {
  void* block = nullptr;
  if (!is_mapped(bytes)) return posix_memalign(&block, alignment, bytes) == 0 ? block : nullptr;
  const std::size_t size = mapped_bytes(bytes);
  block =
      mmap(nullptr, size + kPageBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (block == MAP_FAILED) return nullptr;
  const auto start = reinterpret_cast<std::uintptr_t>(block);
  const std::size_t lead = round_up(start, kPageBytes) - start;
  char* const aligned = static_cast<char*>(block) + lead;
  if (lead > 0) munmap(block, lead);
  munmap(aligned + size, kPageBytes - lead);
  madvise(aligned, size, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
  return aligned;
}

void HostDevice::deallocate(void* block, std::size_t bytes) noexcept {
  if (!is_mapped(bytes)) return std::free(block);
  munmap(block, mapped_bytes(bytes));
}

void* HostDevice::remap(void* block, std::size_t bytes, std::size_t new_bytes) noexcept {
  if (!is_mapped(bytes) || !is_mapped(new_bytes)) return nullptr;
  void* const moved = mremap(block, mapped_bytes(bytes), mapped_bytes(new_bytes), MREMAP_MAYMOVE);
  return moved == MAP_FAILED ? nullptr : moved;
}

std::size_t HostDevice::untouched_bytes(void* block, std::size_t bytes) const noexcept {
  const std::size_t page = system_page_bytes();
  const auto start = reinterpret_cast<std::uintptr_t>(block);
  const std::uintptr_t end = round_down(start + bytes, page);
  std::array<unsigned char, 4096> flags;
  std::size_t untouched = 0;
  for (std::uintptr_t at = round_up(start, page); at < end; at += flags.size() * page) {
    const std::size_t count = std::min(flags.size(), (end - at) / page);
    if (mincore(reinterpret_cast<void*>(at), count * page, flags.data()) != 0) break;
    for (std::size_t i = 0; i < count; ++i) untouched += flags[i] & 1 ? 0 : page;
  }
  return untouched;
}

void HostDevice::zero(void* data, std::size_t bytes) noexcept {
  if (bytes >= kLazyZeroBytes) {
    char* const start = static_cast<char*>(data);
    const auto address = reinterpret_cast<std::uintptr_t>(data);
    const std::size_t lead = round_up(address, kPageBytes) - address;
    const std::size_t whole = round_down(bytes - lead, kPageBytes);
    // This fails on locked memory, which is then written instead.
    if (madvise(start + lead, whole, MADV_DONTNEED) == 0) {
      std::memset(start, 0, lead);
      std::memset(start + lead + whole, 0, bytes - lead - whole);
      return;
    }
  }
  std::memset(data, 0, bytes);
}

MemoryInfo HostDevice::recent_memory_info() const {
  const auto now = std::chrono::steady_clock::now();
  if (now >= stale_at_.load()) {
    const MemoryInfo info = memory_info();
    recent_free_bytes_ = info.free_bytes;
    recent_total_bytes_ = info.total_bytes;
    stale_at_ = now + std::chrono::milliseconds(20);
  }
  return {recent_free_bytes_, recent_total_bytes_};
}

std::size_t HostDevice::capacity_bytes() const {
  struct sysinfo info{};
  sysinfo(&info);
  return (info.totalram + info.totalswap) * info.mem_unit;
}

}  // namespace memstow

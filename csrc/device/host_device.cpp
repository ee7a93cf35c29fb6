#include "device/host_device.h"

#include <sys/sysinfo.h>

#include <algorithm>
#include <fstream>
#include <random>
#include <stdexcept>

#include "device/host_range.h"

namespace memstow {
namespace {

constexpr std::uintptr_t kUserAddressEnd = std::uintptr_t{1} << 48;
constexpr int kPlacementAttempts = 8;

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

}  // namespace

// Nothing is reserved up front: that would count against `ulimit -v`, even one set later. The
// kernel fills a gap from its ends, so the middle of the widest one stays free for us.
std::unique_ptr<AddressRange> HostDevice::reserve(std::size_t bytes) {
  std::random_device random;
  for (int attempt = 0; attempt < kPlacementAttempts; ++attempt) {
    const Run gap = widest_address_gap();
    const std::size_t quarter_pages = gap.size() / 4 / kPageBytes;
    if (quarter_pages == 0) break;
    const std::uintptr_t base =
        round_up(gap.first, kPageBytes) + (quarter_pages + random() % quarter_pages) * kPageBytes;
    auto range = std::make_unique<HostRange>(base, std::min(bytes / kPageBytes, quarter_pages));
    if (range->stake()) return range;
  }
  throw std::runtime_error("found no free addresses for the heap (is /proc mounted?)");
}

std::size_t HostDevice::capacity_bytes() const {
  struct sysinfo info{};
  sysinfo(&info);
  return (info.totalram + info.totalswap) * info.mem_unit;
}

}  // namespace memstow

#include "device/simulated_device.h"

#include <new>

namespace memstow {
namespace {

// The largest simulated range. It is capped because a heap's bookkeeping takes about a hundred real
// bytes for each page that it has used.
constexpr std::size_t kMaxRangeBytes = 32 * 1024 * GiB;
constexpr std::uintptr_t kSimulatedAddressEnd = std::uintptr_t{1} << 63;

}  // namespace

// A range that only counts its mapped bytes. A count is enough: without huge pages, a heap never
// maps a page twice or unmaps one that has no memory.
class SimulatedDevice::Range final : public AddressRange {
 public:
  Range(SimulatedDevice& device, std::uintptr_t base, std::size_t page_count)
      : device_(device), base_(base), page_count_(page_count) {}
  ~Range() override { device_.used_bytes_ -= mapped_bytes_; }

  std::uintptr_t base() const override { return base_; }
  std::size_t page_count() const override { return page_count_; }
  bool map(Run pages, bool) noexcept override {
    if (!device_.take_memory(pages.size() * kPageBytes)) return false;
    mapped_bytes_ += pages.size() * kPageBytes;
    // A GPU takes two calls for each page, and one to give access to them all.
    device_.driver_calls_ += 2 * pages.size() + 1;
    return true;
  }
  void unmap(Run pages) noexcept override {
    mapped_bytes_ -= pages.size() * kPageBytes;
    device_.count_giving_up(2 * pages.size());
    device_.used_bytes_ -= pages.size() * kPageBytes;
  }
  bool move(Run pages, std::size_t) noexcept override {
    device_.count_giving_up(2 * pages.size() + 1);
    return true;
  }

 private:
  SimulatedDevice& device_;
  const std::uintptr_t base_;
  const std::size_t page_count_;
  std::size_t mapped_bytes_ = 0;
};

SimulatedDevice::SimulatedDevice(std::size_t capacity_bytes, bool moving_waits)
    : capacity_bytes_(std::min(capacity_bytes, kMaxBytes - 1)),
      refusal_("The simulated device has " + std::to_string(capacity_bytes_) + " bytes in all."),
      moving_waits_(moving_waits) {}

std::unique_ptr<AddressRange> SimulatedDevice::reserve(std::size_t bytes) {
  const std::size_t pages = std::min(bytes, kMaxRangeBytes) / kPageBytes;
  const std::uintptr_t base = take_addresses(pages * kPageBytes, kPageBytes);
  if (base == 0) throw std::bad_alloc();
  return std::make_unique<Range>(*this, base, pages);
}

void* SimulatedDevice::allocate(std::size_t bytes, std::size_t alignment, bool) noexcept {
  if (!take_memory(bytes)) return nullptr;
  const std::uintptr_t address = take_addresses(bytes, alignment);
  if (address == 0) used_bytes_ -= bytes;
  ++driver_calls_;
  return reinterpret_cast<void*>(address);
}

void SimulatedDevice::deallocate(void*, std::size_t bytes) noexcept {
  used_bytes_ -= bytes;
  count_giving_up(1);
}

void SimulatedDevice::count_giving_up(std::size_t driver_calls) noexcept {
  waits_ += has_freed_.exchange(false);
  driver_calls_ += driver_calls;
}

bool SimulatedDevice::take_memory(std::size_t bytes) noexcept {
  std::size_t used = used_bytes_;
  do {
    if (bytes > capacity_bytes_ - used) return false;
  } while (!used_bytes_.compare_exchange_weak(used, used + bytes));
  return true;
}

std::uintptr_t SimulatedDevice::take_addresses(std::size_t bytes, std::size_t alignment) noexcept {
  std::uintptr_t next = next_address_;
  do {
    if (round_up(next, alignment) + bytes > kSimulatedAddressEnd) return 0;
  } while (!next_address_.compare_exchange_weak(next, round_up(next, alignment) + bytes));
  return round_up(next, alignment);
}

}  // namespace memstow

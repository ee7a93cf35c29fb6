// The devices' caching allocator, which follows the rules of PyTorch's for CUDA, and pinned memory.
#include "allocators.h"

#include <c10/core/CachingDeviceAllocator.h>

#include <cstdlib>
#include <cstring>
#include <set>

#include "timeline.h"

namespace sim {
namespace {

constexpr size_t kRounding = 512;
// As a float of any width, this byte repeated is a NaN.
constexpr int kGarbage = 0xff;

size_t rounded(size_t size) { return (size + kRounding - 1) / kRounding * kRounding; }

char* take_from_host(size_t size, bool is_pinned) {
  auto* address = static_cast<char*>(std::aligned_alloc(kRounding, size));
  TORCH_CHECK(address, "the host has no memory left for the simulated device");
  Timeline::get().add_region({address, size}, is_pinned);
  return address;
}

void give_to_host(void* address) {
  Timeline::get().remove_region(address);
  std::free(address);
}

class CachingAllocator final : public c10::DeviceAllocator {
 public:
  static CachingAllocator& get() {
    static auto* allocator = new CachingAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t wanted) override {
    const c10::Stream stream = current_stream(current_device());
    if (!wanted) return {nullptr, stream.device()};
    const Range range = take(stream, wanted);
    c10::DataPtr pointer(range.begin, range.begin, &release, stream.device());
    // A new owner may write at once, so this races with any stream that still uses the block.
    Timeline::get().launch(stream, {{range, true}}, "the reuse of a freed block");
    std::memset(range.begin, kGarbage, range.size);
    return pointer;
  }

  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override {
    std::lock_guard lock(mutex_);
    if (auto block = live_.find(pointer.get()); block != live_.end()) {
      block->second.readers.insert(key_of(stream));
    }
  }

  void emptyCache(c10::MempoolId_t) override {
    for (int device = 0; device < kDeviceCount; ++device) Timeline::get().wait_for_device(device);
    std::lock_guard lock(mutex_);
    for (Device& device : devices_) shrink(device, 0);
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    std::lock_guard lock(mutex_);
    const Device& device = devices_[index];
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = stats.active_bytes[0] = device.allocated;
    stats.reserved_bytes[0] = device.reserved;
    stats.num_ooms = device.refusals;
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex index) override {
    std::lock_guard lock(mutex_);
    devices_[index].allocated.reset_accumulated();
    devices_[index].reserved.reset_accumulated();
    devices_[index].refusals = 0;
  }

  void resetPeakStats(c10::DeviceIndex index) override {
    std::lock_guard lock(mutex_);
    devices_[index].allocated.reset_peak();
    devices_[index].reserved.reset_peak();
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    std::lock_guard lock(mutex_);
    const Device& device = devices_[index];
    return {std::max<int64_t>(0, device.capacity - device.reserved.current), device.capacity};
  }

  void set_capacity(int index, int64_t capacity) {
    std::lock_guard lock(mutex_);
    devices_[index].capacity = capacity;
    shrink(devices_[index], capacity);
  }

  bool initialized() override { return true; }
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

 private:
  struct Block {
    size_t size;
    c10::Stream stream;
    std::set<c10::StreamId> readers;
  };
  struct Device {
    int64_t capacity = int64_t{4} << 30;
    int64_t refusals = 0;
    c10::CachingAllocator::Stat allocated, reserved;
    // A freed block serves only its own stream, and only a request of its own size.
    std::multimap<std::pair<size_t, c10::StreamId>, char*> cache;
  };

  Range take(c10::Stream stream, size_t wanted) {
    std::lock_guard lock(mutex_);
    Device& device = devices_[stream.device_index()];
    const int64_t size = rounded(wanted);
    if (size > device.capacity - device.allocated.current) {
      ++device.refusals;
      TORCH_CHECK_WITH(OutOfMemoryError, false, "sim out of memory. Tried to allocate ", wanted,
                       " bytes. Device ", int{stream.device_index()}, " has a total capacity of ",
                       device.capacity, " bytes, of which ", device.allocated.current,
                       " are allocated.");
    }
    char* address = nullptr;
    if (auto [first, end] = device.cache.equal_range({size, stream.id()}); first != end) {
      // The block that was freed last is the likeliest to be in use elsewhere.
      address = device.cache.extract(std::prev(end)).mapped();
    } else {
      shrink(device, device.capacity - size);
      address = take_from_host(size, false);
      device.reserved.increase(size);
    }
    device.allocated.increase(size);
    live_.insert({address, {size_t(size), stream, {}}});
    return {address, size_t(size)};
  }

  static void release(void* address) {
    CachingAllocator& self = get();
    std::lock_guard lock(self.mutex_);
    const Block block = self.live_.extract(address).mapped();
    const Range range{static_cast<char*>(address), block.size};
    for (c10::StreamId reader : block.readers) Timeline::get().retire(reader, range);
    Device& device = self.devices_[block.stream.device_index()];
    device.allocated.decrease(block.size);
    device.cache.insert({{block.size, block.stream.id()}, range.begin});
  }

  static void shrink(Device& device, int64_t most_reserved) {
    while (device.reserved.current > most_reserved && !device.cache.empty()) {
      const auto largest = device.cache.extract(std::prev(device.cache.end()));
      device.reserved.decrease(largest.key().first);
      give_to_host(largest.mapped());
    }
  }

  std::mutex mutex_;
  Device devices_[kDeviceCount];
  std::map<void*, Block> live_;
};

class PinnedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    char* address = take_from_host(rounded(std::max<size_t>(size, 1)), true);
    std::memset(address, kGarbage, size);
    return {address, address, &give_to_host, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};

}  // namespace

c10::Allocator* device_allocator() { return &CachingAllocator::get(); }

c10::Allocator* pinned_allocator() {
  static auto* allocator = new PinnedAllocator;
  return allocator;
}

extern "C" void sim_set_capacity(int device, int64_t capacity) {
  CachingAllocator::get().set_capacity(device, capacity);
}

}  // namespace sim

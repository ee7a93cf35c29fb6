// DeviceAllocator::take_usage() and size_of(), which Python calls from any thread.

#include <thread>

#include "blocks.h"
#include "device/simulated_device.h"
#include "manager/device_allocator.h"

namespace memstow {
namespace {

constexpr Kind kUsageKinds[] = {Kind::kHeap, Kind::kNaive, Kind::kPooled, Kind::kRounded};

void* offset_by(void* block, std::size_t bytes) {
  return reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(block) + bytes);
}

}  // namespace

TEST(the_users_peak_and_the_usage_peak_are_independent) {
  for (const Kind kind : kUsageKinds) {
    SimulatedDevice device(GiB);
    DeviceAllocator allocator(device);
    std::mt19937_64 random(5);
    std::vector<std::pair<void*, std::size_t>> blocks(6);
    std::size_t live = 0, users_peak = 0, usage_peak = 0;
    for (int round = 0; round < 2000; ++round) {
      auto& [block, bytes] = blocks[random() % blocks.size()];
      CHECK(allocator.deallocate(block));
      live -= bytes;
      live += bytes = random_size(random, 18);
      block = allocator.allocate(kind, bytes, Source::kDirect);
      users_peak = std::max(users_peak, live);
      usage_peak = std::max(usage_peak, live);
      if (const auto action = random() % 12; action == 0) {
        const LiveUsage usage = allocator.take_usage();
        CHECK(usage.live_bytes == live && usage.peak_bytes == std::exchange(usage_peak, live));
      } else if (action == 1) {
        allocator.reset_peak();
        users_peak = live;
      } else if (action == 2) {
        CHECK(allocator.stats().peak_live_bytes == users_peak);
      }
    }
  }
}

TEST(size_of_is_zero_unless_a_live_block_starts_there) {
  for (const Kind kind : kUsageKinds) {
    SmallHost device;
    DeviceAllocator allocator(device);
    int foreign = 0;
    CHECK(allocator.size_of(nullptr) == 0 && allocator.size_of(&foreign) == 0);
    CHECK(allocator.size_of(offset_by(nullptr, kUnlimited)) == 0);
    for (const std::size_t bytes : {std::size_t{100}, 9 * KiB, 100 * KiB, 3 * MiB}) {
      void* const block = allocator.allocate(kind, bytes, Source::kDirect);
      CHECK(allocator.size_of(block) == bytes);
      // This covers the block's inside, cached and free slots, and a slab's unused end.
      for (std::size_t offset = 32; offset < 64 * KiB; offset += 32) {
        CHECK(allocator.size_of(offset_by(block, offset)) == 0);
      }
      CHECK(allocator.deallocate(block) && allocator.size_of(block) == 0);
      allocator.release();
      CHECK(allocator.size_of(block) == 0);
    }
  }
}

TEST(size_of_and_take_usage_are_safe_while_slabs_come_and_go) {
  SmallHost device;
  DeviceAllocator allocator(device);
  std::atomic<void*> latest = nullptr;
  std::atomic<bool> is_done = false;
  const std::jthread worker([&] {
    for (int round = 0; round < 2000; ++round) {
      latest = allocator.allocate(Kind::kHeap, 1000, Source::kDirect);
      CHECK(allocator.deallocate(latest));
      if (round % 4 == 0) allocator.release();
    }
    is_done = true;
  });
  while (!is_done) {
    const std::size_t bytes = allocator.size_of(latest);
    CHECK(bytes == 0 || bytes == 1000);
    const LiveUsage usage = allocator.take_usage();
    CHECK(usage.live_bytes <= usage.peak_bytes && usage.peak_bytes <= 1000);
    std::this_thread::yield();
  }
}

}  // namespace memstow

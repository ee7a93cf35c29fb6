#include <thread>

#include "blocks.h"
#include "device/simulated_device.h"
#include "manager/device_allocator.h"

namespace memstow {
namespace {

constexpr Kind kEveryKind[] = {Kind::kNaive, Kind::kPooled, Kind::kRounded, Kind::kHeap};

bool holds_only(const void* data, std::size_t bytes, unsigned char value) {
  const auto* const first = static_cast<const unsigned char*>(data);
  return first[0] == value && std::memcmp(first, first + 1, bytes - 1) == 0;
}

struct Solid {
  void* data;
  std::size_t bytes;
  unsigned char mark;
};

// What NumPy does: malloc, calloc, realloc and free, with every byte checked.
void use_as_numpy_does(DeviceAllocator& allocator, Kind kind, unsigned seed, int rounds,
                       std::size_t bits) {
  std::mt19937_64 random(seed);
  std::vector<Solid> live;
  for (int round = 0; round < rounds; ++round) {
    std::size_t bytes = random_size(random, bits);
    void* data = nullptr;
    if (random() % 50 == 0) allocator.release();
    if (live.size() > random() % 12) {
      std::swap(live[random() % live.size()], live.back());
      const Solid old = live.back();
      live.pop_back();
      CHECK(holds_only(old.data, old.bytes, old.mark));
      if (random() % 2 == 0) {
        CHECK(allocator.try_deallocate(old.data) || allocator.deallocate(old.data));
        continue;
      }
      if (random() % 2 == 0) bytes = old.bytes / 2 + 1 + random() % old.bytes;
      data = allocator.reallocate(kind, old.data, {bytes, 64, Use::kDense});
      CHECK(holds_only(data, std::min(bytes, old.bytes), old.mark));
    } else if (random() % 2 == 0) {
      data = allocator.allocate(kind, {bytes, 64, Use::kDense, true}, Source::kNumpy);
      CHECK(holds_only(data, bytes, 0));
    } else if (!(data = allocator.try_allocate(kind, bytes))) {
      data = allocator.allocate(kind, bytes, Source::kNumpy);
    }
    CHECK(allocator.of_kind(kind).size_of(data) == bytes);
    live.push_back({data, bytes, static_cast<unsigned char>(1 + random() % 255)});
    std::memset(data, live.back().mark, bytes);
  }
  for (const Solid& block : live) {
    CHECK(holds_only(block.data, block.bytes, block.mark) && allocator.deallocate(block.data));
  }
}

void check_nothing_is_left(DeviceAllocator& allocator) {
  allocator.release();
  CHECK(allocator.stats().live_bytes == 0 && allocator.stats().reserved_bytes == 0);
}

}  // namespace

TEST(every_kind_zeroes_and_resizes_without_a_wrong_byte) {
  for (const Kind kind : kEveryKind) {
    SmallHost device;
    DeviceAllocator allocator(device);
    use_as_numpy_does(allocator, kind, 1, kind == Kind::kHeap ? 900 : 200, 23);
    use_as_numpy_does(allocator, kind, 2, kind == Kind::kHeap ? 150 : 30, 26);
    check_nothing_is_left(allocator);
  }
}

TEST(threads_share_a_device_allocator_while_it_is_watched) {
  SmallHost device;
  DeviceAllocator allocator(device);
  {
    std::vector<std::jthread> threads;
    for (unsigned i = 0; i < 8; ++i) {
      threads.emplace_back([&, i] {
        const Memory scratch = allocator.workspaces().lend(&threads + i, 100);
        use_as_numpy_does(allocator, kEveryKind[i % 4], i, 500, 18);
        allocator.workspaces().retire(&threads + i);
      });
    }
    for (int round = 0; round < 20; ++round) {
      allocator.leak_watch().survivors_since(allocator.leak_watch().open(nullptr));
      allocator.leak_watch().close();
    }
  }
  check_nothing_is_left(allocator);
}

TEST(a_growing_block_stays_in_place_and_fresh_zeros_stay_untouched) {
  SmallHost device;
  Heap heap(device);
  void* const block = heap.allocate({2 * MiB, 64, Use::kDense});
  for (std::size_t bytes = 2 * MiB; bytes < 40 * MiB; bytes += 777'777) {
    CHECK(heap.resize(block, bytes));
  }
  CHECK(heap.resize(block, 3 * MiB) && heap.release() > 30 * MiB);
  CHECK(heap.stats().reserved_bytes <= 4 * MiB && heap.deallocate_directly(block));
  CHECK(heap.stats().reserved_bytes == 0);
  void* const zeros = heap.allocate({20 * MiB, 64, Use::kDense, true});
  CHECK(resident_bytes(zeros, 20 * MiB) == 0);
}

TEST(a_pool_survives_a_failure_of_its_bookkeeping) {
  SimulatedDevice device(GiB);
  Pool pool(device, Kind::kPooled);
  int refusals = 0;
  for (int failing = 1; failing < 6; ++failing) {
    harness::news_until_failure = failing;
    refusals += runs_out(pool, static_cast<std::size_t>(failing) * MiB);
    harness::news_until_failure = 0;
    pool.release();
    CHECK(device.memory_info().free_bytes == GiB && pool.stats().reserved_bytes == 0);
  }
  CHECK(refusals >= 2 && refusals < 5);
}

}  // namespace memstow

#include <cstring>
#include <random>

#include "device/host_device.h"
#include "harness.h"
#include "offload/pager.h"

// ThreadSanitizer cannot see that a pause orders a thread's writes before the pager's reads.
#ifndef __SANITIZE_THREAD__
namespace {

using namespace memstow;
using offload::Pager;

constexpr std::size_t kPagerLimit = 10 * MiB;

// Leaves the pager some 20 MiB above what it holds, which is too little for the page cache.
MemoryInfo read_short_memory() { return {120 * MiB, 400 * MiB}; }

struct PagedBlock {
  char* data;
  std::vector<char> expected;
};

void use_paged_blocks(Pager& pager, DeviceAllocator& allocator, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<PagedBlock> blocks;
  const auto free_block = [&](std::size_t index) {
    const PagedBlock& block = blocks[index];
    CHECK(std::memcmp(block.data, block.expected.data(), block.expected.size()) == 0);
    pager.forget(block.data);
    CHECK(allocator.deallocate(block.data));
    blocks.erase(blocks.begin() + long(index));
  };
  for (int turn = 0; turn < 60; ++turn) {
    if (blocks.size() < 4 || random() % 3 == 0) {
      const std::size_t bytes = 64 * KiB + random() % (random() % 6 ? 3 * MiB : 13 * MiB);
      const Request request{bytes, kMinAlignment, Use::kDense, /*wants_zeros=*/true};
      const Source source = random() % 4 ? Source::kTorch : Source::kNumpy;
      blocks.push_back({static_cast<char*>(pager.allocate(Kind::kHeap, request, source)),
                        std::vector<char>(bytes)});
      if (blocks.size() > 10) free_block(random() % blocks.size());
    }
    PagedBlock& block = blocks[random() % blocks.size()];
    const std::size_t first = random() % block.expected.size(),
                      bytes = block.expected.size() - first;
    const MemstowSpan span{block.data + first, bytes, true};
    const bool is_announced = random() % 4;
    if (is_announced) {
      pager.begin_op({&span, 1});
      CHECK(pager.fetch({&span, 1}));
    }
    std::memset(block.data + first, turn, bytes);
    std::memset(block.expected.data() + first, turn, bytes);
    if (is_announced) pager.end_op();
  }
  while (!blocks.empty()) free_block(0);
}

TEST(the_pager_keeps_its_limit_every_byte_and_its_counts_among_threads) {
  for (const auto read_memory : {decltype(&read_short_memory){}, &read_short_memory}) {
    HostDevice device;
    DeviceAllocator allocator(device);
    Pager pager(allocator);
    pager.start({kPagerLimit, false, {"/var/tmp"}, 1, read_memory});
    use_paged_blocks(pager, allocator, 0);
    CHECK(allocator.stats().peak_live_bytes <= kPagerLimit + 16 * KiB);
    std::thread other(use_paged_blocks, std::ref(pager), std::ref(allocator), 1);
    use_paged_blocks(pager, allocator, 2);
    other.join();
    const Pager::Figures figures = pager.figures();
    CHECK(!pager.take_error());
    CHECK(figures.peak_offloaded_bytes > kPagerLimit && figures.offloaded_bytes == 0);
    allocator.release();
    CHECK(allocator.stats().live_bytes == 0 && allocator.stats().reserved_bytes == 0);
  }
}

}  // namespace
#endif

// The rules by which the heap takes, moves and returns pages.

#include <set>

#include "blocks.h"

namespace memstow {

TEST(reserved_bytes_never_pass_the_peak_of_used_pages) {
  SmallHost host;
  Heap heap(host);
  std::mt19937_64 random(3);
  std::vector<MarkedBlock> blocks(24);
  std::size_t most_used = 0;
  for (int step = 0; step < 1500; ++step) {
    MarkedBlock& block = blocks[random() % blocks.size()];
    if (block.data) check_and_free(heap, block);
    block = make_block(heap, kSmallLimit + random_size(random, 25));
    std::set<std::uintptr_t> used;
    for (const MarkedBlock& live : blocks) {
      const auto start = reinterpret_cast<std::uintptr_t>(live.data);
      for (auto at = round_down(start, kPageBytes); at < start + live.bytes; at += kPageBytes) {
        used.insert(at);
      }
    }
    most_used = std::max(most_used, used.size());
    CHECK(heap.stats().peak_reserved_bytes == most_used * kPageBytes);
  }
}

TEST(a_hole_too_small_for_a_block_lends_it_its_pages) {
  SmallHost host;
  Heap heap(host);
  const MarkedBlock hole = make_block(heap, 8 * MiB), keeper = make_block(heap, 2 * MiB, 9);
  check_and_free(heap, hole);
  void* bigger = heap.allocate(10 * MiB);
  CHECK(heap.stats().reserved_bytes == 12 * MiB && heap.stats().page_moves == 4);
  CHECK(resident_bytes(hole.data, hole.bytes) == 0);
  CHECK(resident_bytes(bigger, 10 * MiB) == 8 * MiB);
  CHECK(keeper.is_intact());
}

TEST(a_read_just_past_a_block_does_not_fault) {
  SmallHost host;
  Heap heap(host);
  const MarkedBlock block = make_block(heap, 4 * MiB);
  const volatile unsigned char* past = block.data + block.bytes;
  CHECK(*past == 0);
  check_and_free(heap, make_block(heap, 4 * MiB));
  heap.release();
  CHECK(*past == 0);
}

TEST(a_barely_written_block_costs_little_and_is_not_kept) {
  SmallHost host;
  Heap heap(host);
  for (int round = 0; round < 2; ++round) {
    auto* data = static_cast<unsigned char*>(heap.allocate(256 * MiB));
    for (std::size_t at = 0; at < 256 * MiB; at += MiB) data[at] = 1;
    CHECK(resident_bytes(data, 256 * MiB) <= 16 * MiB);
    heap.deallocate(data);
    CHECK(heap.stats().reserved_bytes == 0);
  }
}

// The workspace is written a quarter before the peak and a quarter after it, as oneDNN's LSTM does.
TEST(a_half_written_workspace_stays_out_of_the_peak) {
  SmallHost host;
  if (!host.reserve(GiB)->offers_huge_pages()) return;
  Heap heap(host);
  const MarkedBlock warm_up = make_block(heap, 12 * MiB);
  check_and_free(heap, warm_up);
  const auto resident = [&] { return resident_bytes(warm_up.data, 200 * MiB); };
  for (int step = 0; step < 4; ++step) {
    auto* workspace = static_cast<unsigned char*>(heap.allocate(64 * MiB));
    std::memset(workspace, 1, 16 * MiB);
    std::vector<MarkedBlock> activations;
    for (int i = 0; i < 10; ++i) activations.push_back(make_block(heap, 10 * MiB));
    CHECK(resident() == 116 * MiB);
    for (const MarkedBlock& block : activations) check_and_free(heap, block);
    std::memset(workspace + 16 * MiB, 1, 16 * MiB);
    CHECK(resident() <= 116 * MiB);
    heap.deallocate(workspace);
  }
}

TEST(a_warm_loop_of_written_blocks_makes_no_device_call) {
  SmallHost host;
  Heap heap(host);
  std::uint64_t calls_when_warm = 0;
  for (int step = 0; step < 6; ++step) {
    calls_when_warm = step < 3 ? heap.stats().device_calls : calls_when_warm;
    const MarkedBlock big = make_block(heap, 40 * MiB), medium = make_block(heap, MiB);
    check_and_free(heap, big);
    check_and_free(heap, medium);
  }
  CHECK(heap.stats().device_calls == calls_when_warm);
}

TEST(release_returns_the_holes_between_survivors) {
  SmallHost host;
  Heap heap(host);
  std::vector<MarkedBlock> blocks;
  for (int i = 0; i < 400; ++i) blocks.push_back(make_block(heap, 128 * KiB, 5));
  for (std::size_t i = 0; i < 400; ++i) {
    if (i % 10) check_and_free(heap, blocks[i]);
  }
  heap.release();
  CHECK(heap.stats().reserved_bytes == 40 * 128 * KiB);
  CHECK(resident_bytes(blocks[0].data, 400 * 128 * KiB) == 40 * 128 * KiB);
  const MarkedBlock refill = make_block(heap, 256 * KiB, 6);
  CHECK(heap.stats().reserved_bytes == 42 * 128 * KiB);
  check_and_free(heap, refill);
  for (std::size_t i = 0; i < 400; i += 10) check_and_free(heap, blocks[i]);
  CHECK(heap.stats().reserved_bytes == 0);
}

TEST(headroom_counts_pages_that_are_promised_but_unwritten) {
  struct Container : SmallHost {
    MemoryInfo memory_info() const override { return {132 * MiB, 256 * MiB}; }
  } container;
  Heap heap(container);
  heap.configure({{.heed_headroom = true}, {}});
  void* promised = heap.allocate(60 * MiB);
  CHECK(runs_out(heap, 60 * MiB));
  heap.deallocate(promised);
  CHECK(!runs_out(heap, 60 * MiB));
}

TEST(edge_sizes_and_foreign_pointers) {
  SmallHost host;
  Heap heap(host);
  int foreign = 0;
  CHECK(heap.allocate(0) == nullptr && heap.deallocate(nullptr) && !heap.deallocate(&foreign));
  for (const std::size_t bytes : {kUnlimited, kUnlimited - 63, std::size_t{1} << 62}) {
    CHECK(runs_out(heap, bytes));
  }
  CHECK(heap.stats().allocations == 0 && heap.stats().reserved_bytes == 0);
  Heap other(host);
  for (const std::size_t bytes : {std::size_t{8}, MiB, 4 * MiB}) {
    void* data = other.allocate(bytes);
    CHECK(!heap.deallocate(data) && other.deallocate(data));
  }
}

}  // namespace memstow

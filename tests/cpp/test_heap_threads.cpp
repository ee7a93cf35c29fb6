#include <sys/wait.h>

#include <latch>
#include <thread>

#include "blocks.h"

namespace memstow {
namespace {

using namespace std::chrono_literals;

// Threads swap blocks through shared slots, so that most are freed by a thread other than their
// own.
class Exchange {
 public:
  explicit Exchange(Heap& heap) : heap_(heap) {}
  ~Exchange() {
    for (const MarkedBlock& block : slots_) {
      if (block.data) check_and_free(heap_, block);
    }
  }

  void swap_one(std::mt19937_64& random) {
    MarkedBlock block = make_block(heap_, random_size(random, random() % 16 ? 16 : 23),
                                   static_cast<unsigned char>(1 + random() % 255));
    const std::size_t slot = random() % slots_.size();
    {
      const std::lock_guard lock(locks_[slot]);
      std::swap(block, slots_[slot]);
    }
    if (block.data) check_and_free(heap_, block);
  }

 private:
  Heap& heap_;
  std::array<MarkedBlock, 256> slots_;
  std::array<std::mutex, 256> locks_;
};

bool drains_by_itself(Heap& heap) {
  for (int i = 0; i < 1000 && heap.stats().reserved_bytes > 0; ++i)
    std::this_thread::sleep_for(10ms);
  return heap.stats().reserved_bytes == 0;
}

template <typename Body>
bool succeeds_in_child(Body body) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(30);
    body();
    _exit(0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

}  // namespace

TEST(threads_share_blocks_while_another_releases) {
  SmallHost host;
  Heap heap(host);
  heap.configure({{}, 5ms});
  {
    Exchange exchange(heap);
    std::jthread meddler([&](std::stop_token stop) {
      for (; !stop.stop_requested(); std::this_thread::sleep_for(2ms)) {
        const AllocatorStats stats = heap.stats();
        CHECK(stats.live_bytes <= stats.reserved_bytes);
        heap.release();
        heap.reset_peak();
      }
    });
    for (unsigned wave = 0; wave < 5; ++wave) {
      std::vector<std::jthread> threads;
      for (unsigned i = 0; i < 4; ++i) {
        threads.emplace_back([&, seed = wave * 4 + i] {
          std::mt19937_64 random(seed);
          for (int step = 0; step < 5000; ++step) exchange.swap_one(random);
        });
      }
    }
  }
  CHECK(heap.stats().live_bytes == 0 && heap.stats().allocations == 5 * 4 * 5000);
  CHECK(drains_by_itself(heap));
}

TEST(release_empties_the_cache_of_a_sleeping_thread) {
  SmallHost host;
  Heap heap(host);
  std::latch cached(1), done(1);
  std::jthread sleeper([&] {
    check_and_free(heap, make_block(heap, 100));
    cached.count_down();
    done.wait();
  });
  cached.wait();
  CHECK(heap.release() == kPageBytes && heap.stats().reserved_bytes == 0);
  done.count_down();
}

TEST(a_thread_that_ends_hands_its_blocks_back) {
  SmallHost host;
  Heap heap(host);
  for (int i = 0; i < 300; ++i) {
    std::jthread([&] { check_and_free(heap, make_block(heap, 60 * KiB)); });
  }
  CHECK(heap.stats().peak_reserved_bytes == kPageBytes);
}

TEST(idle_pages_go_back_while_others_stay_busy) {
  SmallHost host;
  Heap heap(host);
  heap.configure({{}, 100ms});
  check_and_free(heap, make_block(heap, 64 * MiB));
  for (int i = 0; i < 2000 && heap.stats().reserved_bytes > 4 * MiB; ++i) {
    check_and_free(heap, make_block(heap, 4 * MiB));
    std::this_thread::sleep_for(5ms);
  }
  CHECK(heap.stats().reserved_bytes <= 4 * MiB);
}

TEST(a_child_keeps_blocks_and_forgets_idle_pages) {
  SmallHost host;
  Heap heap(host);
  const MarkedBlock kept = make_block(heap, 4 * MiB, 3), idle = make_block(heap, 12 * MiB);
  check_and_free(heap, idle);
  CHECK(succeeds_in_child([&] {
    CHECK(kept.is_intact() && heap.stats().reserved_bytes == 4 * MiB);
    CHECK(resident_bytes(idle.data, idle.bytes) == 0);
    const MarkedBlock reused = make_block(heap, 12 * MiB, 4);
    CHECK(succeeds_in_child([&] { CHECK(reused.is_intact()); }));
  }));
  CHECK(heap.stats().reserved_bytes == 16 * MiB);
  const MarkedBlock reused = make_block(heap, 12 * MiB, 5);
  CHECK(succeeds_in_child([&] { CHECK(reused.is_intact()); }));
}

// A sanitizer's own malloc is not safe across a fork with other threads running.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
TEST(fork_while_other_threads_allocate) {
  SmallHost host;
  Heap heap(host);
  heap.configure({{}, 5ms});
  Exchange exchange(heap);
  MarkedBlock inherited = make_block(heap, 3 * MiB, 8);
  const auto churn = [&](std::stop_token stop, unsigned seed) {
    std::mt19937_64 random(seed);
    while (!stop.stop_requested()) exchange.swap_one(random);
  };
  const std::jthread first(churn, 1), second(churn, 2);
  for (unsigned i = 0; i < 100; ++i) {
    CHECK(succeeds_in_child([&] {
      CHECK(inherited.is_intact());
      inherited.write(9, inherited.bytes);
      std::mt19937_64 random(i);
      Exchange own(heap);
      for (int step = 0; step < 100; ++step) own.swap_one(random);
    }));
  }
  CHECK(inherited.is_intact());
}
#endif

}  // namespace memstow

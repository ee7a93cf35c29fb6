// Times small allocations through PyTorch, on threads that share no interpreter lock.

#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>

#include <chrono>
#include <random>
#include <thread>
#include <vector>

namespace {

// Each step replaces one of `window` live blocks. Sizes run from 4 bytes to 64 KiB, evenly by
// logarithm.
template <typename Make>
void churn(unsigned seed, int steps, size_t window, Make make) {
  std::mt19937 random(seed);
  std::vector<std::pair<size_t, size_t>> script(4096);
  for (auto& [slot, bytes] : script) {
    const size_t least = size_t{4} << random() % 14;
    slot = random() % window;
    bytes = least + random() % least;
  }
  std::vector<decltype(make(size_t{}))> live(window);
  for (size_t step = 0; step < static_cast<size_t>(steps); ++step) {
    const auto [slot, bytes] = script[step % script.size()];
    live[slot] = make(bytes);
  }
}

}  // namespace

// Wall-clock nanoseconds for one allocation and one free, on each of `thread_count` threads.
extern "C" __attribute__((visibility("default"))) double nanoseconds_a_pair(int thread_count,
                                                                            int steps, int window,
                                                                            int whole_tensors) {
  const auto start = std::chrono::steady_clock::now();
  std::vector<std::thread> threads;
  for (int i = 0; i < thread_count; ++i) {
    threads.emplace_back([=] {
      c10::Allocator* allocator = c10::GetCPUAllocator();
      if (whole_tensors) {
        churn(i, steps, window,
              [](size_t bytes) { return at::empty({static_cast<int64_t>(bytes)}, at::kByte); });
      } else {
        churn(i, steps, window, [=](size_t bytes) { return allocator->allocate(bytes); });
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start)
             .count() /
         steps;
}

// Seeded random operations on the heap, beside a map of what should be live.

#include <map>

#include "blocks.h"

namespace memstow {
namespace {

// A real range whose calls fail now and then, each in the way that its contract allows.
class FlakyRange : public AddressRange {
 public:
  FlakyRange(std::unique_ptr<AddressRange> real, unsigned one_in)
      : real_(std::move(real)), one_in_(one_in) {}

  bool map(Run pages, bool huge) noexcept override {
    if (!real_->map(pages, huge)) return false;
    return !fails() || (real_->unmap(pages), false);
  }
  bool move(Run from, std::size_t to) noexcept override {
    return fails() ? (real_->unmap(from), false) : real_->move(from, to);
  }
  bool trim(std::size_t offset, std::size_t bytes) noexcept override {
    return !fails() && real_->trim(offset, bytes);
  }
  bool set_inherited(Run pages, bool inherited) noexcept override {
    return !fails() && real_->set_inherited(pages, inherited);
  }
  std::uintptr_t base() const override { return real_->base(); }
  std::size_t page_count() const override { return real_->page_count(); }
  void unmap(Run pages) noexcept override { real_->unmap(pages); }
  std::size_t trim_unit() const override { return real_->trim_unit(); }
  std::size_t resident_bytes(std::size_t page) const noexcept override {
    return real_->resident_bytes(page);
  }
  bool offers_huge_pages() const noexcept override { return real_->offers_huge_pages(); }
  std::size_t idle_allowance() const noexcept override { return 24 * MiB; }
  void finish_unmapping() noexcept override { real_->finish_unmapping(); }

 private:
  bool fails() { return random_() % one_in_ == 0; }

  std::unique_ptr<AddressRange> real_;
  unsigned one_in_;
  std::mt19937 random_{7};
};

struct FlakyHost : SmallHost {
  std::unique_ptr<AddressRange> reserve(std::size_t bytes) override {
    return std::make_unique<FlakyRange>(SmallHost::reserve(bytes), 5);
  }
};

struct Trial {
  MemoryPolicy policy = {};
  bool starve_bookkeeping = false;
  int steps = 4000;
};

class Model {
 public:
  Model(Device& device, const Trial& trial, unsigned seed)
      : heap_(device), trial_(trial), random_(seed) {
    heap_.configure({trial.policy, {}});
  }

  // Returns how many requests were refused.
  int run() {
    for (int step = 0; step < trial_.steps; ++step) {
      const auto choice = random_() % 1000;
      if (choice < 4) {
        const std::size_t before = heap_.stats().reserved_bytes;
        const std::size_t released = heap_.release();
        CHECK(released == before - heap_.stats().reserved_bytes);
        for (const auto& [address, block] : live_) CHECK(block.is_intact());
      } else if (choice < 8) {
        heap_.reset_peak();
        peak_live_bytes_ = live_bytes_;
      } else if (choice < 500 + (step / 200 % 2 ? -100u : 100u) || live_.empty()) {
        allocate();
      } else {
        free_one();
      }
      // Reading the counters also merges the thread tallies, so most steps skip it.
      if (random_() % 8 == 0) check_counters();
    }
    CHECK(heap_.stats().page_moves > 0);
    while (!live_.empty()) free_one();
    check_counters();
    heap_.release();
    CHECK(heap_.stats().reserved_bytes == 0);
    return refusals_;
  }

 private:
  // Blocks come from several stack depths, which the heap takes for several places in a program.
  [[gnu::noinline]] void* allocate_from(std::size_t depth, std::size_t bytes, std::size_t align) {
    void* volatile data =
        depth == 0 ? heap_.allocate({bytes, align}) : allocate_from(depth - 1, bytes, align);
    return data;
  }

  void allocate() {
    const std::size_t bytes = random_size(random_, 25);
    const std::size_t alignment = random_() % 16 ? kMinAlignment : std::size_t{1} << random_() % 22;
    const std::size_t site = random_() % 4;
    MarkedBlock block{nullptr, bytes};
    harness::news_until_failure = trial_.starve_bookkeeping ? static_cast<int>(random_() % 6) : 0;
    try {
      block.data = static_cast<unsigned char*>(allocate_from(site, bytes, alignment));
    } catch (const OutOfMemory&) {
      ++refusals_;
    }
    harness::news_until_failure = 0;
    if (!block.data) return;

    CHECK(reinterpret_cast<std::uintptr_t>(block.data) % std::max(alignment, kMinAlignment) == 0);
    const auto above = live_.lower_bound(block.data);
    CHECK(above == live_.end() || block.data + bytes <= above->first);
    if (above != live_.begin()) {
      CHECK(std::prev(above)->first + std::prev(above)->second.bytes <= block.data);
    }
    block.write(static_cast<unsigned char>(1 + random_() % 255), bytes * site / 3);
    live_[block.data] = block;
    live_bytes_ += bytes;
    peak_live_bytes_ = std::max(peak_live_bytes_, live_bytes_);
    ++allocations_;
  }

  void free_one() {
    const auto chosen = std::next(live_.begin(), static_cast<long>(random_() % live_.size()));
    check_and_free(heap_, chosen->second);
    live_bytes_ -= chosen->second.bytes;
    live_.erase(chosen);
  }

  void check_counters() {
    const AllocatorStats stats = heap_.stats();
    CHECK(stats.live_bytes == live_bytes_);
    CHECK(stats.peak_live_bytes == peak_live_bytes_);
    CHECK(stats.allocations == allocations_);
    CHECK(stats.reserved_bytes >= live_bytes_);
    CHECK(stats.peak_reserved_bytes >= stats.reserved_bytes);
    CHECK(stats.peak_reserved_bytes <= trial_.policy.limit_bytes);
  }

  Heap heap_;
  Trial trial_;
  std::mt19937_64 random_;
  std::map<unsigned char*, MarkedBlock> live_;
  std::size_t live_bytes_ = 0, peak_live_bytes_ = 0, allocations_ = 0;
  int refusals_ = 0;
};

}  // namespace

TEST(heap_matches_the_model) {
  SmallHost host;
  for (unsigned seed = 0; seed < 3; ++seed) CHECK(Model(host, {}, seed).run() == 0);
}

TEST(heap_matches_the_model_without_huge_pages) {
  SmallHost host;
  CHECK(Model(host, {.policy = {.huge_pages = false}, .steps = 2000}, 10).run() == 0);
}

TEST(heap_matches_the_model_under_a_limit) {
  SmallHost host;
  for (unsigned seed = 20; seed < 23; ++seed) {
    CHECK(Model(host, {.policy = {.limit_bytes = 81 * MiB}}, seed).run() > 0);
  }
}

TEST(heap_matches_the_model_when_the_device_fails) {
  FlakyHost host;
  for (unsigned seed = 30; seed < 32; ++seed) CHECK(Model(host, {}, seed).run() > 0);
}

// The retry succeeds, since only one call of operator new fails.
TEST(heap_matches_the_model_when_bookkeeping_fails) {
  SmallHost host;
  CHECK(Model(host, {.starve_bookkeeping = true, .steps = 1500}, 40).run() == 0);
}

}  // namespace memstow

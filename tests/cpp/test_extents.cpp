#include <algorithm>
#include <random>

#include "alloc/heap/extents.h"
#include "alloc/heap/size_classes.h"
#include "harness.h"

namespace memstow {

TEST(extents_choose_as_an_exhaustive_search_does) {
  constexpr std::size_t kUnits = 400, kUnit = 64;
  std::mt19937_64 random(1);
  Extents extents({0, kUnits * kUnit}, kUnit);
  std::vector<bool> taken(kUnits);
  std::vector<Run> blocks;
  const auto set_taken = [&](Run block, bool value) {
    for (std::size_t at = block.first; at < block.end; at += kUnit) taken[at / kUnit] = value;
  };
  for (int step = 0; step < 20000; ++step) {
    if (!blocks.empty() && random() % 100 < 48) {
      std::swap(blocks[random() % blocks.size()], blocks.back());
      CHECK(extents.give_back(blocks.back().first)->extent.end == blocks.back().end);
      CHECK(!extents.give_back(blocks.back().first));
      set_taken(blocks.back(), false);
      blocks.pop_back();
      continue;
    }
    const std::size_t bytes = 1 + random() % (20 * kUnit);
    std::optional<Run> best;
    for_each_run(
        {0, kUnits}, [&](std::size_t i) { return !taken[i]; },
        [&](Run hole) {
          if (hole.size() * kUnit >= bytes && (!best || hole.size() < best->size())) best = hole;
        });
    const std::optional<Run> block = extents.take(bytes, kUnit);
    CHECK(block.has_value() == best.has_value());
    if (!block) continue;
    CHECK(block->first == best->first * kUnit && block->size() == round_up(bytes, kUnit));
    set_taken(*block, true);
    blocks.push_back(*block);
  }
}

TEST(each_small_size_gets_the_least_class_that_holds_it) {
  for (std::size_t bytes = 1; bytes < kSmallLimit; ++bytes) {
    const std::size_t size_class = size_class_of(bytes);
    CHECK(kClassBytes[size_class] >= bytes && kClassBytes[size_class] % kMinAlignment == 0);
    CHECK(size_class == 0 || kClassBytes[size_class - 1] < bytes);
  }
}

}  // namespace memstow

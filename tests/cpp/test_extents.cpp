#include <algorithm>
#include <random>
#include <utility>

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

TEST(a_lane_s_offsets_go_to_another_only_once_they_are_unclaimed) {
  constexpr std::size_t kCount = 4096;
  Extents extents({0, kCount}, 1);
  std::vector<Lane> last_lane(kCount, kNoLane);
  std::vector<Run> live;
  std::mt19937 random(0);
  for (int step = 0; step < 20000; ++step) {
    const auto lane = static_cast<Lane>(1 + random() % 4);
    if (random() % 2 == 0 && !live.empty()) {
      std::swap(live[random() % live.size()], live.back());
      CHECK(extents.give_back(live.back().first).has_value());
      live.pop_back();
    } else if (const auto block = extents.take(1 + random() % 100, 1, lane)) {
      for (std::size_t i = block->first; i < block->end; ++i) {
        const Lane earlier = std::exchange(last_lane[i], lane);
        CHECK(earlier == kNoLane || earlier == lane);
      }
      live.push_back(*block);
    } else {
      extents.unclaim();
      std::vector<Lane> of_live(kCount, kNoLane);
      for (const Run& each : live) {
        for (std::size_t i = each.first; i < each.end; ++i) of_live[i] = last_lane[i];
      }
      last_lane = of_live;
    }
  }
  for (const Run& each : live) extents.give_back(each.first);
  extents.unclaim();
  CHECK(extents.take(kCount, 1, kFirstLane).has_value());
}

}  // namespace memstow

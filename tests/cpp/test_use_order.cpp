#include <algorithm>
#include <numeric>

#include "harness.h"
#include "offload/use_order.h"

namespace {

using memstow::offload::UseOrder;
using memstow::offload::Uses;

// A cache that evicts whatever the order says is needed last.
struct OrderedCache {
  OrderedCache(std::size_t count, std::size_t most) : things(count), capacity(most) {
    for (Uses& each : things) order.add(each);
  }

  // Returns the misses.
  int run(const std::vector<std::size_t>& uses) {
    int misses = 0;
    for (const std::size_t index : uses) {
      for (int op = 0; op < 5; ++op) order.begin_op();
      order.note_use(things[index]);
      if (std::ranges::count(resident, &things[index])) continue;
      ++misses;
      if (resident.size() == capacity) {
        const auto distance = [&](const Uses* each) { return order.distance(*each); };
        resident.erase(std::ranges::max_element(resident, {}, distance));
      }
      resident.push_back(&things[index]);
    }
    return misses;
  }

  UseOrder order;
  std::vector<Uses> things;
  std::vector<Uses*> resident;
  std::size_t capacity;
};

std::vector<std::size_t> counting_up(std::size_t count) {
  std::vector<std::size_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

TEST(a_cycle_keeps_a_fixed_set_resident) {
  OrderedCache cache(100, 60);
  for (int pass = 0; pass < 3; ++pass) cache.run(counting_up(100));
  const int misses = cache.run(counting_up(100));
  CHECK(misses >= 40 && misses <= 42);
}

TEST(the_forecast_tells_a_forward_pass_from_its_recomputation) {
  std::vector<std::size_t> step = counting_up(96);
  for (std::size_t layer = 16; layer-- > 0;) {
    for (std::size_t each = 0; each < 6; ++each) step.push_back(6 * layer + each);
    for (std::size_t each = 6; each-- > 0;) step.push_back(6 * layer + each);
  }
  OrderedCache cache(96, 96);
  cache.run(step), cache.run(step);
  cache.run(counting_up(42));
  std::vector<Uses*> upcoming;
  cache.order.for_each_upcoming([&](Uses& each, std::uint64_t) {
    upcoming.push_back(&each);
    return upcoming.size() < 20;
  });
  CHECK(upcoming.size() == 20);
  for (std::size_t i = 0; i < 20; ++i) CHECK(upcoming[i] == &cache.things[42 + i]);
}

TEST(what_has_no_past_is_read_ahead_in_the_direction_of_its_use) {
  for (const bool is_forward : {true, false}) {
    OrderedCache cache(20, 20);
    Uses* next = nullptr;
    for (std::size_t step = 0; step < 6; ++step) {
      cache.order.for_each_neighbour(cache.things[is_forward ? step : 19 - step],
                                     [&](Uses& each, std::uint64_t) { return !(next = &each); });
    }
    CHECK(next == &cache.things[is_forward ? 6 : 13]);
  }
}

TEST(what_is_removed_is_never_forecast) {
  OrderedCache cache(30, 30);
  for (int pass = 0; pass < 3; ++pass) cache.run(counting_up(30));
  cache.order.remove(cache.things[3]);
  int count = 0;
  cache.order.for_each_upcoming([&](Uses& each, std::uint64_t) {
    CHECK(&each != &cache.things[3]);
    return ++count;
  });
  CHECK(count == 29);
}

}  // namespace

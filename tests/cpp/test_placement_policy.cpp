#include "alloc/pages/placement_policy.h"
#include "harness.h"

namespace memstow {
namespace {

// A steady state in which every idle page has been used, with a slack of 3 pages.
constexpr PlacementInputs kSteadyInputs{.wanted_pages = 5,
                                        .backed_pages = 200,
                                        .peak_used_pages = 200,
                                        .is_limited = false,
                                        .is_steady_state = true,
                                        .has_stale_idle_pages = false};

template <typename Change>
bool chooses(PageSource source, std::size_t max_pages, Change change) {
  PlacementInputs inputs = kSteadyInputs;
  change(inputs);
  const PageChoice choice = choose_pages(inputs);
  return choice.source == source && choice.max_pages == max_pages;
}

}  // namespace

TEST(a_steady_state_maps_fresh_pages_only_within_its_slack) {
  CHECK(chooses(PageSource::kFresh, 3, [](auto&) {}));
  CHECK(chooses(PageSource::kFresh, 2, [](auto& in) { in.wanted_pages = 2; }));
  CHECK(chooses(PageSource::kFresh, 1, [](auto& in) { in.backed_pages = 202; }));
  CHECK(chooses(PageSource::kNewestIdle, 5, [](auto& in) { in.backed_pages = 203; }));
  CHECK(chooses(PageSource::kNewestIdle, 5, [](auto& in) { in.backed_pages = 300; }));
}

TEST(where_moving_waits_pages_are_fresh_while_there_is_room) {
  CHECK(chooses(PageSource::kFresh, 5,
                [](auto& in) { in.is_limited = true, in.room_to_avoid_waiting = 9; }));
  CHECK(chooses(PageSource::kFresh, 4,
                [](auto& in) { in.is_limited = true, in.room_to_avoid_waiting = 4; }));
}

TEST(idle_pages_move_in_every_other_case) {
  CHECK(chooses(PageSource::kNewestIdle, 5, [](auto& in) { in.is_steady_state = false; }));
  CHECK(chooses(PageSource::kNewestIdle, 5, [](auto& in) { in.is_limited = true; }));
  CHECK(chooses(PageSource::kOldestIdle, 5, [](auto& in) { in.has_stale_idle_pages = true; }));
}

}  // namespace memstow

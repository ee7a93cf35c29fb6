#pragma once

#include <array>
#include <unordered_map>

#include "step/plan.h"

namespace memstow::step {

// How a step's last call went.
enum class State {
  kNew,
  kReplaying,      // a plan covered it
  kPlanned,        // none did, and one was made
  kNothingToPlan,  // it had no temporaries
  kObstructed,     // a plan covered it, but its ranges were not free, or another plan was followed
  kOutOfTime,      // planning has used up its allowance
  kResting,        // plans kept missing, so it ran on the heap alone
  kTooLong,
  kFailed,
  kJoined,  // it ran inside another step
  kInterrupted,
  kOffHeap,  // some of its blocks came from another allocator
  kTaken,    // another thread had the arena
};

// What a call did.
struct Outcome {
  Recording recording;
  std::size_t planned_bytes = 0;  // of its temporaries
  double seconds = 0;
};

// One function's plans, and what it has learned about which comes when. Not thread-safe.
class Step {
 public:
  static constexpr std::size_t kMostPlans = 32;
  static constexpr std::size_t kMostBlocks = std::size_t{1} << 17;  // in one recording

  // Counts a call. False if it should run on the heap alone.
  bool begin();
  void conclude(Outcome outcome);
  // For a call that gave no recording.
  void conclude(State state);

  const std::vector<Plan>& plans() const { return plans_; }
  // The place among plans() of the one that calls which began like this have needed.
  std::optional<std::size_t> expected_plan(std::size_t first_size) const;
  // The one that sets the arena's size, if there is any.
  const Plan* largest_plan() const;
  void adopt(Plan plan);

  std::uint64_t calls() const { return calls_; }
  State state() const { return state_; }
  double hit_rate() const { return hit_rate_; }

 private:
  Plan* find_or_make_plan(const Recording& recording);
  Plan* pack(Recording recording, Plan* replaced);
  void remember(const Recording& recording, const Plan& plan);
  std::array<std::uint64_t, 3> contexts(std::size_t first_size) const;
  void count_miss();

  std::vector<Plan> plans_;
  // Plans' ids, by each of a call's contexts().
  std::unordered_map<std::uint64_t, std::uint64_t> expected_;
  std::uint64_t previous_call_ = 0, repeats_ = 0;
  std::uint64_t calls_ = 0, plans_made_ = 0;
  State state_ = State::kNew;
  double hit_rate_ = 0;
  double allowance_seconds_ = 2;
  int misses_ = 0;
  std::uint64_t rest_left_ = 0, next_rest_ = 0;
};

}  // namespace memstow::step

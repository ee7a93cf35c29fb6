#pragma once

#include <array>
#include <unordered_map>
#include <unordered_set>

#include "step/plan.h"

namespace memstow::step {

// How a step's last call went.
enum class State {
  kNew,
  kReplaying,      // a plan covered it
  kPlanned,        // none did, and one was made
  kNothingToPlan,  // it had no temporaries
  kObstructed,     // a plan covered it, but its ranges were not free, or another plan was followed
  kOutOfTime,      // planning has used up its time allowance
  kResting,        // plans kept missing, so the step is backing off and ran without one
  kTooLong,        // it had too many blocks to record
  kFailed,         // it raised an exception
  kJoined,         // it ran inside another step
  kInterrupted,    // see Stepper::interrupt()
  kOffHeap,        // some of its blocks came from another allocator
  kTaken,          // another thread had the arena
};

// The record of one finished call.
struct Outcome {
  Recording recording;
  std::size_t planned_bytes = 0;  // the bytes of temporaries that got their planned offset
  double seconds = 0;
};

// The plans of one repeatedly called function, and a predictor of which plan its next call will
// need. Not thread-safe.
class Step {
 public:
  static constexpr std::size_t kMaxPlans = 32;
  static constexpr std::size_t kMaxBlocks = std::size_t{1} << 17;  // in one recording

  // Counts a call. Returns false if the step is backing off, and the call should run without a
  // plan.
  bool begin();
  // Ends a call, and makes a plan for its recording if none covers it.
  void finish_call(Outcome outcome);
  // Ends a call that gave no recording.
  void finish_call(State state);

  const std::vector<Plan>& plans() const { return plans_; }
  // The index in plans() of the plan that a call is predicted to need, given its first block's
  // size.
  std::optional<std::size_t> expected_plan(std::size_t first_size) const;
  // Whether an earlier call that became loose in this way stayed on its plan. See Looseness.
  bool trusts(std::uint64_t key) const { return trusted_.contains(key); }
  // The plan that needs the largest arena, or null if there is none.
  const Plan* largest_plan() const;
  // Adds a plan, and evicts the least recently used ones if there are too many.
  void adopt(Plan plan);

  std::uint64_t calls() const { return calls_; }
  State state() const { return state_; }
  double hit_rate() const { return hit_rate_; }

 private:
  Plan* find_or_make_plan(const Recording& recording);
  Plan* pack(Recording recording, Plan* replaced);
  void remember(const Recording& recording, const Plan& plan);
  std::array<std::uint64_t, 3> contexts(std::size_t first_size) const;
  void trust(const Recording& recording, const Plan& plan);
  void count_miss();

  std::vector<Plan> plans_;
  // Plans' ids, by each of a call's contexts().
  std::unordered_map<std::uint64_t, std::uint64_t> expected_;
  std::unordered_set<std::uint64_t> trusted_;
  std::uint64_t previous_call_ = 0, repeats_ = 0;
  std::uint64_t calls_ = 0, plans_made_ = 0;
  State state_ = State::kNew;
  double hit_rate_ = 0;
  double allowance_seconds_ = 2;
  int misses_ = 0;
  std::uint64_t backoff_calls_left_ = 0, next_backoff_ = 0;
};

}  // namespace memstow::step

#include "step/step.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "util/bytes.h"

namespace memstow::step {
namespace {

constexpr std::size_t kMostSlots = 2 * Step::kMostBlocks;  // in all plans
constexpr std::size_t kMostExpectations = 4096;
constexpr std::uint64_t kMostRepeats = 256;
// Planning earns this share of the step's own time, and one packing may take this long.
constexpr double kPlanningShare = 0.02, kMostPackingSeconds = 1, kMostAllowanceSeconds = 2;
// After this many poor calls in a row the step rests, each time for twice as long.
constexpr int kMostMisses = 16;
constexpr std::uint64_t kLongestRest = 512;
constexpr double kPoorHitRate = 0.5, kGoodHitRate = 0.95;

std::uint64_t mix(std::uint64_t hash, std::uint64_t value) {
  return (hash ^ value ^ (hash >> 29)) * 0x9e3779b97f4a7c15;
}

// In a far larger plan, a call's blocks would lie scattered and each hold a page.
bool are_of_one_scale(std::size_t a, std::size_t b) {
  return std::max(a, b) <= std::max(4 * std::min(a, b), 8 * MiB);
}

}  // namespace

bool Step::begin() {
  ++calls_;
  if (rest_left_ == 0) return true;
  --rest_left_;
  conclude(State::kResting);
  return false;
}

void Step::conclude(State state) {
  state_ = state;
  hit_rate_ = 0;
  if (state == State::kTooLong) count_miss();
}

void Step::conclude(Outcome outcome) {
  allowance_seconds_ =
      std::min(allowance_seconds_ + kPlanningShare * outcome.seconds, kMostAllowanceSeconds);
  std::size_t bytes = 0;
  for (const Block& block : outcome.recording) bytes += block.is_temporary() ? block.size : 0;
  if (bytes == 0) {
    state_ = State::kNothingToPlan;
    hit_rate_ = 1;
    return;
  }
  hit_rate_ = static_cast<double>(outcome.planned_bytes) / static_cast<double>(bytes);
  if (Plan* plan = find_or_make_plan(outcome.recording)) {
    plan->last_used = calls_;
    remember(outcome.recording, *plan);
  }
  if (hit_rate_ < kPoorHitRate) return count_miss();
  misses_ = 0;
  next_rest_ /= 2;
}

void Step::count_miss() {
  if (++misses_ < kMostMisses) return;
  misses_ = 0;
  rest_left_ = next_rest_ =
      std::clamp<std::uint64_t>(2 * next_rest_, kMostMisses / 2, kLongestRest);
}

Plan* Step::find_or_make_plan(const Recording& recording) {
  const std::size_t bound = lower_bound_of(recording);
  std::vector<Plan*> alike;
  for (Plan& plan : plans_) {
    if (!have_one_structure(plan.slots, recording)) continue;
    if (!are_of_one_scale(plan.lower_bound, bound)) continue;
    if (covers(plan.slots, recording)) {
      state_ = hit_rate_ >= kGoodHitRate ? State::kReplaying : State::kObstructed;
      return &plan;
    }
    alike.push_back(&plan);
  }
  state_ = State::kOutOfTime;
  if (allowance_seconds_ <= 0) return nullptr;
  for (Plan* plan : alike) {
    // Shapes that grow along different axes would together need more than either.
    Recording both = merged(plan->slots, recording);
    const std::size_t larger = std::max(bound, plan->lower_bound);
    if (lower_bound_of(both) <= larger + larger / 200) return pack(std::move(both), plan);
  }
  return pack(recording, nullptr);
}

Plan* Step::pack(Recording recording, Plan* replaced) {
  const auto start = std::chrono::steady_clock::now();
  std::optional<Plan> plan =
      make_plan(std::move(recording), std::min(allowance_seconds_, kMostPackingSeconds));
  allowance_seconds_ -=
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  if (!plan) return nullptr;
  state_ = State::kPlanned;
  if (replaced) {
    plan->id = replaced->id;
    return &(*replaced = std::move(*plan));
  }
  adopt(std::move(*plan));
  return &plans_.back();
}

void Step::adopt(Plan plan) {
  std::size_t slots = plan.slots.size();
  for (const Plan& other : plans_) slots += other.slots.size();
  while (!plans_.empty() && (plans_.size() >= kMostPlans || slots > kMostSlots)) {
    const auto oldest = std::ranges::min_element(plans_, {}, &Plan::last_used);
    slots -= oldest->slots.size();
    plans_.erase(oldest);
  }
  plan.id = ++plans_made_;
  plans_.push_back(std::move(plan));
}

// All that is known as a call begins, the most telling first: the size of its first block, what the
// call before did, and how many times in a row that was done, as when gradients accumulate.
std::array<std::uint64_t, 3> Step::contexts(std::size_t first_size) const {
  const std::uint64_t after_previous = mix(previous_call_, first_size);
  return {mix(after_previous, repeats_), after_previous, first_size};
}

void Step::remember(const Recording& recording, const Plan& plan) {
  if (expected_.size() >= kMostExpectations) expected_.clear();
  for (const std::uint64_t key : contexts(recording.front().size)) expected_[key] = plan.id;
  std::uint64_t call = plan.id;
  for (const Block& block : recording) call = mix(call, block.size);
  repeats_ = std::exchange(previous_call_, call) == call ? std::min(repeats_ + 1, kMostRepeats) : 0;
}

std::optional<std::size_t> Step::expected_plan(std::size_t first_size) const {
  for (const std::uint64_t key : contexts(first_size)) {
    const auto id = expected_.find(key);
    if (id == expected_.end()) continue;
    const auto plan = std::ranges::find(plans_, id->second, &Plan::id);
    if (plan != plans_.end()) return static_cast<std::size_t>(plan - plans_.begin());
  }
  return std::nullopt;
}

const Plan* Step::largest_plan() const {
  return plans_.empty() ? nullptr : &*std::ranges::max_element(plans_, {}, &Plan::height);
}

}  // namespace memstow::step

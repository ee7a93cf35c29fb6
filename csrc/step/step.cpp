#include "step/step.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "step/looseness.h"
#include "util/bytes.h"

namespace memstow::step {
namespace {

constexpr std::size_t kMaxSlots = 2 * Step::kMaxBlocks;  // in all plans
constexpr std::size_t kMaxExpectations = 4096;
constexpr std::uint64_t kMaxRepeats = 256;
// The time allowance for planning grows by a share of the step's own time. One packing and the
// whole allowance are each capped.
constexpr double kPlanningShare = 0.02, kMaxPackingSeconds = 1, kMaxAllowanceSeconds = 2;
// After this many poor calls in a row the step backs off from planning, each time for twice as
// long.
constexpr int kMaxMisses = 16;
constexpr std::uint64_t kMaxBackoffCalls = 512;
constexpr double kPoorHitRate = 0.5, kGoodHitRate = 0.95;

// Whether two peaks are close enough to share a plan. In a far larger plan, a call's blocks would
// be scattered and each would hold a page.
bool are_similar_in_size(std::size_t a, std::size_t b) {
  return std::max(a, b) <= std::max(4 * std::min(a, b), 8 * MiB);
}

}  // namespace

bool Step::begin() {
  ++calls_;
  if (backoff_calls_left_ == 0) return true;
  --backoff_calls_left_;
  finish_call(State::kResting);
  return false;
}

void Step::finish_call(State state) {
  state_ = state;
  hit_rate_ = 0;
  if (state == State::kTooLong) count_miss();
}

void Step::finish_call(Outcome outcome) {
  allowance_seconds_ =
      std::min(allowance_seconds_ + kPlanningShare * outcome.seconds, kMaxAllowanceSeconds);
  std::size_t bytes = 0;
  for (const Block& block : outcome.recording) bytes += block.is_planned() ? block.size : 0;
  if (bytes == 0) {
    state_ = State::kNothingToPlan;
    hit_rate_ = 1;
    return;
  }
  hit_rate_ = static_cast<double>(outcome.planned_bytes) / static_cast<double>(bytes);
  if (Plan* plan = find_or_make_plan(outcome.recording)) {
    plan->last_used = calls_;
    remember(outcome.recording, *plan);
    trust(outcome.recording, *plan);
  }
  if (hit_rate_ < kPoorHitRate) return count_miss();
  misses_ = 0;
  next_backoff_ /= 2;
}

void Step::count_miss() {
  if (++misses_ < kMaxMisses) return;
  misses_ = 0;
  backoff_calls_left_ = next_backoff_ =
      std::clamp<std::uint64_t>(2 * next_backoff_, kMaxMisses / 2, kMaxBackoffCalls);
}

Plan* Step::find_or_make_plan(const Recording& recording) {
  const std::size_t bound = lower_bound_of(recording);
  std::vector<Plan*> alike;
  for (Plan& plan : plans_) {
    if (!have_same_lifetimes(plan.slots, recording)) continue;
    if (!are_similar_in_size(plan.lower_bound, bound)) continue;
    if (covers(plan.slots, recording)) {
      state_ = hit_rate_ >= kGoodHitRate ? State::kReplaying : State::kObstructed;
      return &plan;
    }
    alike.push_back(&plan);
  }
  state_ = State::kOutOfTime;
  if (allowance_seconds_ <= 0) return nullptr;
  for (Plan* plan : alike) {
    // Merge only if that barely raises the peak. Shapes that grow along different axes would
    // together need more than either.
    Recording both = merged(plan->slots, recording);
    const std::size_t larger = std::max(bound, plan->lower_bound);
    if (lower_bound_of(both) <= larger + larger / 200) return pack(std::move(both), plan);
  }
  return pack(recording, nullptr);
}

Plan* Step::pack(Recording recording, Plan* replaced) {
  const auto start = std::chrono::steady_clock::now();
  std::optional<Plan> plan =
      make_plan(std::move(recording), std::min(allowance_seconds_, kMaxPackingSeconds));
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
  while (!plans_.empty() && (plans_.size() >= kMaxPlans || slots > kMaxSlots)) {
    const auto oldest = std::ranges::min_element(plans_, {}, &Plan::last_used);
    slots -= oldest->slots.size();
    plans_.erase(oldest);
  }
  plan.id = ++plans_made_;
  plans_.push_back(std::move(plan));
}

// The keys that predict a call's plan, most specific first. They hash the size of its first block,
// what the previous call did, and how many calls in a row did that (as when gradients accumulate).
std::array<std::uint64_t, 3> Step::contexts(std::size_t first_size) const {
  const std::uint64_t after_previous = mix(previous_call_, first_size);
  return {mix(after_previous, repeats_), after_previous, first_size};
}

void Step::remember(const Recording& recording, const Plan& plan) {
  if (expected_.size() >= kMaxExpectations) expected_.clear();
  for (const std::uint64_t key : contexts(recording.front().size)) expected_[key] = plan.id;
  std::uint64_t call = plan.id;
  for (const Block& block : recording) call = mix(call, block.size);
  repeats_ = std::exchange(previous_call_, call) == call ? std::min(repeats_ + 1, kMaxRepeats) : 0;
}

// Notes where a call like this one becomes loose in a plan that covers it.
void Step::trust(const Recording& recording, const Plan& plan) {
  if (trusted_.size() >= kMaxExpectations) trusted_.clear();
  std::vector<std::vector<std::size_t>> deaths(recording.size() + 1);
  Looseness looseness;
  for (std::size_t time = 0; time < recording.size(); ++time) {
    for (const std::size_t block : deaths[time]) looseness.count_free(block);
    const Block& slot = plan.slots[time];
    looseness.count_allocation(recording[time].size, slot.is_planned() ? slot.size : 0);
    if (const auto key = looseness.key_if_loose(plan))
      return static_cast<void>(trusted_.insert(*key));
    if (slot.is_temporary()) deaths[slot.death].push_back(time);
  }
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

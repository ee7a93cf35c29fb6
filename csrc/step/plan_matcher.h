#pragma once

#include <bitset>

#include "step/looseness.h"
#include "step/step.h"

namespace memstow::step {

// Matches a running call against a step's plans, since only the call's allocations show which plan
// applies. It follows one plan until the call contradicts it, and then switches to another that
// still fits.
class PlanMatcher {
 public:
  PlanMatcher() = default;
  explicit PlanMatcher(const Step& step) : step_(&step) {
    for (std::size_t i = 0; i < step.plans().size(); ++i) fitting_.set(i);
  }

  struct Match {
    std::size_t offset;
    std::uint32_t origin;  // 0 unless the call has matched the plan so far
  };

  // The planned offset of the block that is allocated at `time`. Empty if the plan has no slot for
  // it. May throw std::bad_alloc.
  std::optional<Match> place(std::size_t time, std::size_t size, Lane lane) {
    if (has_given_up_) return std::nullopt;
    const std::vector<Plan>& plans = step_->plans();
    rule_out([&](const Plan& plan) {
      return time >= plan.slots.size() || plan.freed_before[time] != freed_ ||
             plan.slots[time].lane != lane ||
             (plan.slots[time].is_planned() && plan.slots[time].size < size);
    });
    if (time == 0) current_ = step_->expected_plan(size);
    if (fitting_.any() && !(current_ && fitting_[*current_])) current_ = tightest(time);
    if (!current_) return has_given_up_ = true, std::nullopt;
    const Plan& plan = plans[*current_];
    const Block* const slot = time < plan.slots.size() ? &plan.slots[time] : nullptr;
    const bool has_slot = slot && slot->is_planned() && slot->size >= size && slot->lane == lane;
    // A request that is tried again after running out of memory comes with the same time.
    if (time == looseness_.count()) looseness_.count_allocation(size, has_slot ? slot->size : 0);
    if (const auto key = looseness_.key_if_loose(plan);
        key && !(is_trusted_ && fitting_[*current_])) {
      is_trusted_ = step_->trusts(*key);
      has_given_up_ = !is_trusted_;
    }
    if (!has_slot || has_given_up_) return std::nullopt;
    return Match{plan.offsets[time], fitting_[*current_] ? slot->origin : 0};
  }

  // Whether the plan that the call matches leaves this block to the heap, as one that is lazy.
  bool is_lazy(std::size_t time) const {
    return current_ && !has_given_up_ && fitting_[*current_] &&
           time < step_->plans()[*current_].slots.size() &&
           step_->plans()[*current_].slots[time].is_lazy;
  }

  void note_free(std::size_t block, std::size_t time) {
    if (has_given_up_) return;
    ++freed_;
    looseness_.count_free(block);
    rule_out([&](const Plan& plan) { return plan.slots[block].death != time; });
  }

 private:
  template <typename Contradicts>
  void rule_out(Contradicts contradicts) {
    const std::vector<Plan>& plans = step_->plans();
    for (std::size_t i = 0; i < plans.size(); ++i) {
      if (fitting_[i] && contradicts(plans[i])) fitting_.reset(i);
    }
  }

  // The fitting plan with the smallest slot at `time`, and the most recently used among equals.
  std::size_t tightest(std::size_t time) const {
    const std::vector<Plan>& plans = step_->plans();
    const auto rank = [&](std::size_t i) {
      return std::pair(plans[i].slots[time].size, ~plans[i].last_used);
    };
    std::optional<std::size_t> best;
    for (std::size_t i = 0; i < plans.size(); ++i) {
      if (fitting_[i] && (!best || rank(i) < rank(*best))) best = i;
    }
    return *best;
  }

  const Step* step_ = nullptr;
  std::bitset<Step::kMaxPlans> fitting_;
  std::optional<std::size_t> current_;
  std::uint32_t freed_ = 0;
  Looseness looseness_;
  bool is_trusted_ = false, has_given_up_ = false;
};

}  // namespace memstow::step

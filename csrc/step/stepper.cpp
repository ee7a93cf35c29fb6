#include "step/stepper.h"

namespace memstow::step {

void Stepper::enter(const std::shared_ptr<Step>& step, OriginReader read_origin) {
  const bool wants_arena = step->begin();
  const std::thread::id self = std::this_thread::get_id();
  if (owner_ == self) {
    ++call_.depth;
    return step->conclude(State::kJoined);
  }
  if (!wants_arena) return;
  if (std::thread::id nobody; !owner_.compare_exchange_strong(nobody, self)) {
    return step->conclude(State::kTaken);
  }
  const std::size_t base = heap_.open_arena();
  const std::scoped_lock locks(turn_mutex_, mutex_);
  call_ = {step, read_origin, Follower(*step), base, Clock::now(), 1, {}, false, {}, {}};
}

void Stepper::leave(bool has_succeeded) {
  if (owner_ != std::this_thread::get_id() || --call_.depth > 0) return;
  Call call;
  {
    const std::scoped_lock locks(turn_mutex_, mutex_);
    std::swap(call, call_);
  }
  heap_.close_arena();
  owner_ = std::thread::id();
  if (!has_succeeded) return call.step->conclude(State::kFailed);
  if (call.abandoned_as) return call.step->conclude(*call.abandoned_as);
  if (call.was_bypassed) {
    return call.step->conclude(State::kOffHeap);
  }
  call.outcome.seconds = std::chrono::duration<double>(Clock::now() - call.start).count();
  try {
    call.step->conclude(std::move(call.outcome));
  } catch (const std::bad_alloc&) {
    // The call's result matters more than a plan for the next.
    call.step->conclude(State::kTooLong);
  }
}

void Stepper::interrupt() {
  const std::lock_guard turn(turn_mutex_);
  if (call_.step) call_.abandoned_as = State::kInterrupted;
}

void* Stepper::allocate_recorded(Request request) {
  const std::lock_guard turn(turn_mutex_);
  if (!call_.step || call_.abandoned_as) return heap_.allocate(request);
  // The packer keeps to the sizes' common divisor, and so to a coarser alignment than its own.
  const std::size_t unit = heap_.alignment() > kMinAlignment ? heap_.alignment() : 1;
  const std::size_t size = std::max(round_up(request.bytes, unit), request.bytes);
  const std::optional<Follower::Advice> advice = advise(size);
  void* const planned =
      advice ? heap_.allocate_in_arena(call_.base + advice->offset, request) : nullptr;
  void* const block = planned ? planned : heap_.allocate(request);
  record(block, size, planned != nullptr, advice ? advice->origin : 0);
  return block;
}

std::optional<Follower::Advice> Stepper::advise(std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  return call_.follower.place(call_.outcome.recording.size(), bytes);
}

void Stepper::record(void* block, std::size_t bytes, bool is_planned, std::uint32_t origin) noexcept
    try {
  // Reading the stack costs as much as all the rest, so the plan's word is taken where it has one.
  const std::string place = call_.read_origin && origin == 0 ? call_.read_origin() : "";
  const std::lock_guard lock(mutex_);
  Recording& recording = call_.outcome.recording;
  recording.push_back({bytes, Block::kSurvives, origin ? origin : origins_.number_of(place)});
  call_.live[block] = {static_cast<std::uint32_t>(recording.size() - 1), is_planned};
  if (recording.size() > Step::kMostBlocks) call_.abandoned_as = State::kTooLong;
} catch (const std::bad_alloc&) {
  call_.abandoned_as = State::kTooLong;
}

void Stepper::note_free(void* block) noexcept {
  const std::lock_guard lock(mutex_);
  const auto entry = call_.live.extract(block);
  if (!entry) return;
  const auto [index, is_planned] = entry.mapped();
  Recording& recording = call_.outcome.recording;
  recording[index].death = static_cast<std::uint32_t>(recording.size());
  call_.follower.note_free(index, recording.size());
  if (is_planned) call_.outcome.planned_bytes += recording[index].size;
}

std::string Stepper::origin(std::uint32_t number) {
  const std::lock_guard lock(mutex_);
  return origins_.places().at(number);
}

// A child goes its own way, as a data loader's worker does, so the call in progress ends here.
void Stepper::after_fork_in_child() noexcept {
  call_ = {};
  owner_ = std::thread::id();
  mutex_.unlock();
  turn_mutex_.unlock();
}

}  // namespace memstow::step

#include "step/stepper.h"

namespace memstow::step {

void Stepper::enter(const std::shared_ptr<Step>& step, OriginReader read_origin) {
  const bool wants_arena = step->begin();
  const std::thread::id self = std::this_thread::get_id();
  if (owner_ == self) {
    ++call_.depth;
    return step->finish_call(State::kJoined);
  }
  if (!wants_arena) return;
  if (std::thread::id nobody; !owner_.compare_exchange_strong(nobody, self)) {
    return step->finish_call(State::kTaken);
  }
  heap_.open_arena();
  const std::scoped_lock locks(allocation_mutex_, mutex_);
  call_ = {step, read_origin, PlanMatcher(*step), Clock::now(), 1, {}, false, {}, {}};
}

void Stepper::leave(bool has_succeeded) {
  if (owner_ != std::this_thread::get_id() || --call_.depth > 0) return;
  Call call;
  {
    const std::scoped_lock locks(allocation_mutex_, mutex_);
    std::swap(call, call_);
  }
  heap_.close_arena();
  owner_ = std::thread::id();
  if (!has_succeeded) return call.step->finish_call(State::kFailed);
  if (call.abandoned_as) return call.step->finish_call(*call.abandoned_as);
  if (call.was_bypassed) {
    return call.step->finish_call(State::kOffHeap);
  }
  call.outcome.seconds = std::chrono::duration<double>(Clock::now() - call.start).count();
  try {
    call.step->finish_call(std::move(call.outcome));
  } catch (const std::bad_alloc&) {
    // There is no memory to plan with, which must not fail a call that succeeded.
    call.step->finish_call(State::kTooLong);
  }
}

void Stepper::interrupt() {
  const std::lock_guard allocation_lock(allocation_mutex_);
  if (call_.step) call_.abandoned_as = State::kInterrupted;
}

void* Stepper::allocate_recorded(Request request) {
  const std::lock_guard allocation_lock(allocation_mutex_);
  if (!call_.step || call_.abandoned_as) return heap_.allocate(request);
  // Round sizes up to the device's alignment. The packer's offsets are multiples of the sizes'
  // common divisor, so they are then aligned too.
  const std::size_t unit = heap_.alignment() > kMinAlignment ? heap_.alignment() : 1;
  const std::size_t size = std::max(round_up(request.bytes, unit), request.bytes);
  const std::optional<PlanMatcher::Match> match = find_match(size, request.lane);
  void* const planned = match ? heap_.allocate_in_arena(match->offset, request) : nullptr;
  void* const block = planned ? planned : heap_.allocate(request);
  record(block, size, request.lane, planned != nullptr, match ? match->origin : 0);
  return block;
}

std::optional<PlanMatcher::Match> Stepper::find_match(std::size_t bytes, Lane lane) noexcept try {
  const std::lock_guard lock(mutex_);
  return call_.matcher.place(call_.outcome.recording.size(), bytes, lane);
} catch (const std::bad_alloc&) {
  call_.abandoned_as = State::kTooLong;
  return std::nullopt;
}

void Stepper::record(void* block, std::size_t bytes, Lane lane, bool is_planned,
                     std::uint32_t origin) noexcept try {
  // Reading the Python stack costs as much as all the rest, so use the plan's origin if it has one.
  const std::string place = call_.read_origin && origin == 0 ? call_.read_origin() : "";
  const std::lock_guard lock(mutex_);
  Recording& recording = call_.outcome.recording;
  recording.push_back({bytes, Block::kSurvives, origin ? origin : origins_.number_of(place), lane,
                       call_.matcher.is_lazy(recording.size())});
  call_.live[block] = {static_cast<std::uint32_t>(recording.size() - 1), is_planned};
  if (recording.size() > Step::kMaxBlocks) call_.abandoned_as = State::kTooLong;
} catch (const std::bad_alloc&) {
  call_.abandoned_as = State::kTooLong;
}

void Stepper::note_free(void* block) noexcept {
  const bool is_lazy = heap_.is_partly_unwritten(block);
  const std::lock_guard lock(mutex_);
  const auto entry = call_.live.extract(block);
  if (!entry) return;
  const auto [index, is_planned] = entry.mapped();
  Recording& recording = call_.outcome.recording;
  recording[index].death = static_cast<std::uint32_t>(recording.size());
  recording[index].is_lazy |= is_lazy;
  call_.matcher.note_free(index, recording.size());
  if (is_planned) call_.outcome.planned_bytes += recording[index].size;
}

std::string Stepper::origin(std::uint32_t number) {
  const std::lock_guard lock(mutex_);
  return origins_.places().at(number);
}

// Ends the call in progress, since a child such as a data loader's worker will never finish it.
void Stepper::after_fork_in_child() noexcept {
  call_ = {};
  owner_ = std::thread::id();
  mutex_.unlock();
  allocation_mutex_.unlock();
}

}  // namespace memstow::step

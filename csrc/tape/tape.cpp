#include "tape/tape.h"

#include <algorithm>
#include <utility>

namespace memstow::tape {
namespace {

// A chain of ops that saves nothing is cut at this length, so that it cannot grow without end.
constexpr std::uint32_t kMostDepth = 1024;
// Holding a value this small costs less than looking for a way to do without it.
constexpr std::size_t kLeastReleasedBytes = 64 * 1024;

template <typename T>
void erase_last(std::vector<T>& items, T item) {
  items.erase(std::next(std::find(items.rbegin(), items.rend(), item)).base());
}

}  // namespace

void Tape::add(std::shared_ptr<Storage> storage, std::size_t bytes, Reason reason, Place place) {
  auto value = std::make_unique<Value>();
  value->bytes = bytes, value->reason = reason, value->place = place;
  storage->index_ = storages_.size();
  storages_.push_back(std::move(storage));
  attach(*storages_.back(), value.release());
}

void Tape::attach(Storage& storage, Value* value) {
  storage.value = value;
  value->storage = &storage;
  storage.own_seconds = storage.segment_seconds = 0;
  storage.segment_bytes = 0;
  update(storage);
}

void Tape::overwrite(Storage& storage, Reason reason, Place place, bool is_expendable) {
  Value* const old = storage.value;
  auto value = std::make_unique<Value>();
  value->bytes = old->bytes, value->place = place;
  value->reason = old->maker || old->reason != Reason::kOlder ? reason : Reason::kOlder;
  if (!old->maker && !old->readers.empty()) {
    std::shared_ptr<Storage> copy = storage.copy();
    copy->is_expendable = is_expendable;
    copy->index_ = storages_.size();
    storages_.push_back(std::move(copy));
    attach(*storages_.back(), old);
  } else {
    old->storage = nullptr;
    if (old->readers.empty()) unlink(*old), delete old;
  }
  attach(storage, value.release());
  collect();
}

Op* Tape::begin_op(std::vector<Value*> inputs, bool may_hold_inputs) {
  Op* const op = new Op;
  op->inputs = std::move(inputs);
  for (Value* const input : op->inputs) {
    if (input->readers.empty()) input->first_read_seconds = seconds_;
    if (may_hold_inputs && input->maker && input->readers.size() > 0) {
      const double since_first_reader =
          seconds_ - input->first_read_seconds - input->readers.front()->seconds;
      input->is_long_lived |= since_first_reader > 2 * input->maker->seconds;
    }
    input->last_read_bytes = saved_bytes_;
    input->readers.push_back(op);
    update(*input->storage);
  }
  return op;
}

void Tape::finish_op(Op* op, std::shared_ptr<const void> call, const std::vector<Storage*>& results,
                     double seconds, Place place) {
  op->call = std::move(call);
  op->seconds = seconds, op->place = place, op->order = ++order_;
  seconds_ += seconds;
  pass_seconds_ += seconds;
  std::uint32_t depth = 1;
  for (const Value* const input : op->inputs) {
    const bool is_saved = input->storage && !input->storage->saves.empty();
    if (input->maker && !is_saved) depth = std::max(depth, input->depth + 1);
    // Making room for the op may have given up what it has just overwritten.
    if (!input->maker && !input->storage) depth = kMostDepth + 1;
  }
  bool is_used = false;
  for (Storage* const storage : results) {
    Value* const value = storage && depth <= kMostDepth ? storage->value : nullptr;
    op->results.push_back(value);
    if (!value) continue;
    value->maker = op, value->depth = depth, value->reason = Reason::kNotWorthIt;
    op->result_bytes += value->bytes;
    update(*storage);
    is_used = true;
  }
  if (!is_used) dead_ops_.push_back(op);
  collect();
  if (storages_.size() > sweep_at_) sweep();
}

std::uint64_t Tape::save(Storage& storage) {
  const std::size_t bytes = storage.saves.empty() ? storage.value->bytes : 1;
  ++save_count_;
  pass_bytes_ += bytes;
  position_ = saved_bytes_ += bytes;
  storage.saves.push_back(saved_bytes_);
  update(storage);
  return saved_bytes_;
}

void Tape::unsave(Storage& storage, std::uint64_t stamp) {
  erase_last(storage.saves, stamp);
  --save_count_;
  if (!storage.value) return;
  // During a backward pass nothing will read it any more, and its maker keeps earlier values alive.
  const bool is_finished = storage.is_reached || storage.is_dropped;
  if (is_finished && storage.saves.empty() && storage.value->readers.empty()) {
    remove(storage);
    collect();
  } else {
    update(storage);
  }
}

void Tape::reach(Storage& storage, std::uint64_t stamp) {
  storage.is_reached = true;
  position_ = stamp;
}

std::uint64_t Tape::distance_to(const Storage& storage) const {
  if (storage.saves.empty()) return position_ - std::min(position_, storage.value->last_read_bytes);
  const auto later = std::upper_bound(storage.saves.begin(), storage.saves.end(), position_);
  // If the backward pass has gone by all its slots, only another pass can need it.
  return later == storage.saves.begin() ? UINT64_MAX / 2 : position_ - *std::prev(later);
}

double Tape::progress() const {
  const auto behind = static_cast<double>(saved_bytes_ - position_);
  return std::min(1.0, behind / static_cast<double>(std::max<std::uint64_t>(pass_bytes_, 1)));
}

void Tape::drop(Storage& storage) {
  storage.drop();
  storage.is_dropped = true;
  update(storage);
}

void Tape::note_restored(Storage& storage) {
  storage.is_dropped = false;
  storage.is_reached = true;
  storage.segment_seconds = 0, storage.segment_bytes = 0;
  if (storage.value) update(storage);
}

std::optional<Plan> Tape::plan(Storage& dropped) {
  if (!dropped.value) return std::nullopt;
  const std::uint64_t visit = new_visit();
  Plan plan;
  const auto number_of = [&](Value& value) {
    if (value.visit != visit) {
      value.visit = visit, value.number = plan.variables.size();
      const bool has_place = value.storage && value.storage->is_wanted();
      plan.variables.push_back(
          {has_place ? storages_[value.storage->index_] : nullptr, value.bytes, value.stays()});
    }
    return value.number;
  };
  std::vector<Op*> ops;
  for (std::vector<Value*> missing{dropped.value}; !missing.empty();) {
    Op* const op = missing.back()->maker;
    missing.pop_back();
    if (!op) return std::nullopt;
    if (op->visit == visit) continue;
    op->visit = visit;
    ops.push_back(op);
    for (Value* const input : op->inputs) {
      const std::size_t number = number_of(*input);
      ++plan.variables[number].uses;
      if (!input->stays()) missing.push_back(input);
    }
  }
  std::sort(ops.begin(), ops.end(), [](Op* a, Op* b) { return a->order < b->order; });
  for (Op* const op : ops) {
    if (std::exchange(op->trim, trims_) != trims_) op->times_recomputed = 0;
    Plan::Step step{op->call, {}, {}, op->seconds, op->place, ++op->times_recomputed};
    for (Value* const input : op->inputs) step.inputs.push_back(input->number);
    for (Value* const result : op->results) {
      // Dropping one of these now would make the op run yet again.
      if (result && result->stays()) result->storage->is_reached = true;
      step.results.push_back(result && !result->stays() ? number_of(*result) : Plan::kUnused);
    }
    plan.steps.push_back(std::move(step));
  }
  return plan;
}

template <typename Visit>
void Tape::for_each_storage(Visit visit) {
  // A visit may remove any storage, which changes the order of the others.
  for (const std::shared_ptr<Storage>& storage : std::vector(storages_)) {
    if (storage->value) visit(*storage);
    collect();
  }
}

void Tape::sweep() {
  for (std::size_t index = storages_.size(); index-- > 0;) {
    Storage& storage = *storages_[index];
    if (!storage.is_wanted() && !storage.is_alive()) remove(storage);
  }
  collect();
  sweep_at_ = storages_.size() + 64 + storages_.size() / 4;
}

void Tape::trim() {
  sweep();
  ++trims_;
  is_trimming_ = true;
  for_each_storage([&](Storage& storage) {
    storage.is_reached = false;
    if (storage.saves.empty() && storage.value->readers.empty()) remove(storage);
  });
  is_trimming_ = false;
}

void Tape::begin_pass() {
  if (!has_saves()) pass_seconds_ = 0;
  position_ = saved_bytes_;
  pass_bytes_ = 0;
  for (const std::shared_ptr<Storage>& storage : storages_) {
    if (!storage->saves.empty()) pass_bytes_ += storage->value->bytes;
  }
}

void Tape::cut() {
  sweep();
  for_each_storage([&](Storage& storage) {
    if (storage.value->maker && !storage.is_dropped && storage.is_shared()) {
      forget_maker(*storage.value);
    }
  });
}

void Tape::release_unprofitable() {
  std::vector<std::shared_ptr<Storage>> held;
  for (const std::shared_ptr<Storage>& storage : storages_) {
    const Value& value = *storage->value;
    const bool is_extra = storage->is_held && storage->saves.empty() && !value.maker;
    if (is_extra && value.bytes >= kLeastReleasedBytes && !storage->is_shared()) {
      held.push_back(storage);
    }
  }
  for (const std::shared_ptr<Storage>& storage : held) {
    if (!storage->value) continue;
    const std::vector<Value*> dependents = dependents_of(*storage->value);
    std::size_t droppable_bytes = 0;
    bool is_needed = false;
    for (const Value* const each : dependents) {
      if (!each->storage || each->storage->saves.empty()) continue;
      is_needed |= each->storage->is_dropped;
      droppable_bytes += each->bytes;
    }
    if (!is_needed && droppable_bytes <= 2 * storage->value->bytes) {
      give_up(dependents);
    }
  }
}

void Tape::release_expendable() {
  for_each_storage([&](Storage& storage) {
    if (storage.is_expendable) give_up(dependents_of(*storage.value));
  });
}

// The values that are made from this one, up to and including the first whose bytes are there.
std::vector<Value*> Tape::dependents_of(Value& value) {
  const std::uint64_t visit = new_visit();
  std::vector<Value*> found;
  for (std::vector<Value*> open{&value}; !open.empty();) {
    const Value* const next = open.back();
    open.pop_back();
    for (const Op* const reader : next->readers) {
      for (Value* const result : reader->results) {
        if (!result || result->visit == visit) continue;
        result->visit = visit;
        found.push_back(result);
        const Storage* const storage = result->storage;
        const bool is_there = storage && !storage->is_dropped && storage->is_alive();
        if (!is_there) open.push_back(result);
      }
    }
  }
  return found;
}

void Tape::give_up(const std::vector<Value*>& dependents) {
  for (Value* const each : dependents) {
    unlink(*each);
    if (each->storage) update(*each->storage);
  }
  collect();
}

Tape::~Tape() {
  while (!storages_.empty()) remove(*storages_.back()), collect();
}

void Tape::forget_maker(Value& value) {
  unlink(value);
  update(*value.storage);
}

// Takes a value from its maker's results. Call collect() afterwards.
void Tape::unlink(Value& value) {
  Op* const op = std::exchange(value.maker, nullptr);
  if (!op) return;
  *std::find(op->results.begin(), op->results.end(), &value) = nullptr;
  if (std::all_of(op->results.begin(), op->results.end(), [](Value* each) { return !each; })) {
    dead_ops_.push_back(op);
  }
}

// Stops following a storage. Call collect() afterwards.
void Tape::remove(Storage& storage) {
  const std::shared_ptr<Storage> keep_alive = storages_[storage.index_];
  storages_.back()->index_ = storage.index_;
  std::swap(storages_[storage.index_], storages_.back());
  storages_.pop_back();
  Value* const value = std::exchange(storage.value, nullptr);
  value->storage = nullptr;
  activation_bytes_ -= std::exchange(storage.counted_bytes_, 0);
  storage.leave();
  if (std::exchange(storage.is_held, false)) storage.set_held(false);
  if (value->readers.empty()) unlink(*value), delete value;
}

void Tape::update(Storage& storage) {
  const Value& value = *storage.value;
  const bool should_hold = !value.readers.empty() && (!value.maker || value.is_long_lived);
  if (should_hold != storage.is_held) storage.set_held(storage.is_held = should_hold);
  const bool is_activation = value.stays() && value.reason != Reason::kOlder;
  activation_bytes_ -= storage.counted_bytes_;
  activation_bytes_ += storage.counted_bytes_ = is_activation ? value.bytes : 0;
}

void Tape::collect() {
  // Until then, the program may yet read a value that it holds.
  const bool is_past_forward = is_trimming_ || position_ < saved_bytes_;
  while (!dead_ops_.empty()) {
    const std::unique_ptr<Op> op(dead_ops_.back());
    dead_ops_.pop_back();
    for (Value* const input : op->inputs) {
      erase_last(input->readers, op.get());
      if (!input->readers.empty()) continue;
      Storage* const storage = input->storage;
      if (!storage) {
        unlink(*input);
        delete input;
      } else if (storage->saves.empty() && (is_past_forward || !storage->is_shared())) {
        remove(*storage);
      } else {
        update(*storage);
      }
    }
  }
}

}  // namespace memstow::tape

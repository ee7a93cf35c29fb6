// Which of an accelerator's storages may move, which leave, and which are fetched.
#include "hooks/recorder/device_pager.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include "hooks/recorder/call.h"
#include "hooks/recorder/callers.h"
#include "hooks/recorder/recorder.h"

namespace memstow::recorder {

using offload::UseOrder;

constexpr std::uint64_t kMostRawOperands = 16;

DevicePager::Entry* DevicePager::find(c10::StorageImpl* storage) {
  const auto found = entries_.find(storage);
  return found == entries_.end() ? nullptr : &found->second;
}

DevicePager::Entry* DevicePager::track(const c10::Storage& storage) {
  Entry* entry = find(storage.unsafeGetStorageImpl());
  if (!entry) {
    // A storage that only borrows its bytes, as from DLPack, is not ours to move.
    if (storage.nbytes() < kLeastBytes || !storage.resizable()) return nullptr;
    if (entries_.size() > sweep_at_) sweep();
    entry = &entries_.try_emplace(storage.unsafeGetStorageImpl(), storage).first->second;
    order_.add(*entry);
  }
  refresh(*entry);
  return entry;
}

// Starts afresh with a storage that has been resized, dropped or recomputed.
void DevicePager::refresh(Entry& entry) {
  c10::StorageImpl* const storage = entry.impl();
  if (entry.has_barrier && !has_write_barrier(*storage) && !entry.running_ops) {
    before_raw_write(storage);
  }
  if (storage->data() == entry.data && storage->nbytes() == entry.bytes) return;
  end_copy(entry, /*moves=*/false);
  entry.home = nullptr;
  entry.data = storage->data(), entry.bytes = storage->nbytes();
  entry.stream = recorder_.stream.id();
  entry.place = is_offloaded(storage) ? kHome : kDevice;
}

void DevicePager::sweep() {
  for (auto each = entries_.begin(); each != entries_.end();) {
    Entry& entry = each->second;
    // It was read ahead for an op that never came.
    if (entry.place == kArriving && entry.weak.use_count() == 1) end_copy(entry, /*moves=*/false);
    const bool is_dead = entry.weak.expired();
    if (is_dead) order_.remove(entry);
    each = is_dead ? entries_.erase(each) : std::next(each);
  }
  sweep_at_ = 2 * entries_.size() + 64;
}

bool DevicePager::can_move(const Entry& entry) const {
  if (entry.is_held || entry.running_ops || entry.bytes < kLeastBytes || !entry.data) return false;
  // The kernel that a raw pointer is for may still be allocating its results.
  const bool is_latest = entry.raw_number && raw_count_ - entry.raw_number < kMostRawOperands;
  if (is_latest && order_.now() - entry.raw_at <= UseOrder::kRecentOps) return false;
  // A second reference to a storage that only Python holds would need Python's lock.
  if (entry.weak.use_count() == 1 && has_python_object(*entry.impl())) return false;
  const c10::DataPtr& pointer = entry.impl()->data_ptr();
  const bool is_own_block = pointer.get() == pointer.get_context() && entry.impl()->allocator();
  return entry.place != kDevice || (is_own_block && entry.stream == recorder_.stream.id());
}

bool DevicePager::watch(Entry& entry) {
  return entry.has_barrier = !entry.is_held && set_write_barrier(*entry.impl());
}

bool DevicePager::needs_barrier(c10::StorageImpl* storage) const {
  const auto found = entries_.find(storage);
  return found != entries_.end() && found->second.has_barrier;
}

void DevicePager::before_raw_write(c10::StorageImpl* storage) {
  Entry* const entry = find(storage);
  // Many kernels ask for such a pointer only to read.
  if (!entry || entry->running_ops) return;
  end_copy(*entry, /*moves=*/false);
  entry->home = nullptr;
  entry->has_barrier = false;
  entry->raw_number = ++raw_count_, entry->raw_at = order_.now();
  unwatched_.push_back(storage);
  if (captures || !is_on_own_stream()) hold(*entry, /*may_fetch=*/false);
}

void DevicePager::hold_for_extension(c10::StorageImpl* storage) {
  const bool sees_ops = c10::impl::tls_is_dispatch_key_included(kKey) &&
                        !c10::impl::tls_is_dispatch_key_excluded(kKey);
  if (!sees_ops || Running::is_any_on_thread() || Recorder::Lock::is_taken()) return;
  // This takes the loader's lock, so it comes before ours.
  if (!is_called_by_extension()) return;
  const Recorder::Lock lock(recorder_, /*may_release=*/false);
  if (Entry* const entry = find(storage)) hold(*entry, /*may_fetch=*/false);
}

void DevicePager::watch_again() {
  for (c10::StorageImpl* const storage : std::exchange(unwatched_, {})) {
    if (Entry* const entry = find(storage)) watch(*entry);
  }
}

bool DevicePager::is_on_own_stream() const {
  const c10::Device device = recorder_.device;
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device) == recorder_.stream;
}

void DevicePager::hold(Entry& entry, bool may_fetch) {
  if (!std::exchange(entry.is_held, true)) {
    if (!captures && may_fetch && entry.place == kHome)
      start_arriving(recorder_.job().get(), entry);
    end_copy(entry, /*moves=*/entry.place == kArriving);
    // The allocator cannot tell when another stream is done with a home, so it is never reused.
    if (entry.place == kHome) held_homes_.push_back(home_of(entry));
    entry.home = nullptr;
    entry.has_barrier = false;
    if (!recorder_.find(entry.impl())) clear_write_barrier(*entry.impl());
    if (entry.has_moved && !captures) {
      entry.settled.emplace(recorder_.device.type()).record(recorder_.stream);
    }
  }
  // Only the program's own stream has waited for its copies.
  if (entry.settled && !captures && !is_on_own_stream()) {
    const c10::Device device = recorder_.device;
    entry.settled->block(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  }
}

void DevicePager::adopt(const c10::Storage& storage) {
  if (Entry* const entry = track(storage); entry && !entry->running_ops) watch(*entry);
}

void DevicePager::bring_back() {
  sweep();
  for (auto& [storage, entry] : entries_) {
    refresh(entry);
    if (entry.place == kHome && !entry.is_held) start_arriving(nullptr, entry);
    end_copy(entry, /*moves=*/entry.place == kArriving);
    entry.home = nullptr;
    entry.has_barrier = false;
    if (!recorder_.find(storage)) clear_write_barrier(*storage);
  }
  // Copies and kernels may still be using the homes.
  if (outward_) recorder_.stream.synchronize();
  homes.release_unused();
}

std::size_t DevicePager::window_bytes(const Job& job) const {
  return job.is_soft || !is_at_work() ? 0 : std::max<std::int64_t>(job.limit, 0) / 8;
}

std::size_t DevicePager::reserve_bytes(const Job& job) const {
  return is_writing_ ? window_bytes(job) / 2 : 0;
}

std::size_t DevicePager::evict(Job& job, std::size_t bytes, std::size_t spare_bytes,
                               std::uint64_t least_distance) {
  if (captures) return 0;
  struct Candidate {
    bool is_idle;
    double worth;
    Entry* entry;
  };
  sweep();
  std::vector<Candidate> candidates;
  for (auto& [storage, entry] : entries_) {
    refresh(entry);
    if ((entry.place != kDevice && entry.place != kArriving) || !can_move(entry)) continue;
    const bool is_idle = order_.is_idle(entry) && entry.place == kDevice;
    const std::uint64_t distance = order_.distance(entry);
    if (distance < least_distance || (!is_idle && (!bytes || job.is_soft))) continue;
    const bool is_clean = entry.home || entry.place == kArriving;
    candidates.push_back({is_idle, static_cast<double>(distance + 1) / (2 - is_clean), &entry});
  }
  const auto is_worse = [](const Candidate& one, const Candidate& other) {
    return std::tie(one.is_idle, one.worth, one.entry->serial) <
           std::tie(other.is_idle, other.worth, other.entry->serial);
  };
  std::make_heap(candidates.begin(), candidates.end(), is_worse);
  std::size_t found = 0;
  for (; !candidates.empty(); candidates.pop_back()) {
    std::pop_heap(candidates.begin(), candidates.end(), is_worse);
    if (found >= bytes + spare_bytes * candidates.back().is_idle) break;
    Entry& entry = *candidates.back().entry;
    entry.was_read_in_vain = entry.place == kArriving;
    if (entry.was_read_in_vain) end_copy(entry, /*moves=*/false);
    if (entry.was_read_in_vain || start_leaving(job, entry)) found += entry.bytes;
  }
  return found;
}

// `growth` is the room that the present op needs.
void DevicePager::read_ahead(Job& job, std::size_t growth, const Entry* unforeseen) {
  const std::size_t window = window_bytes(job);
  if (!MEMSTOW_WRITE_BARRIER || !window || order_.now() < next_read_ahead_) return;
  std::size_t ahead = 0;
  // Making room may erase entries, so the order is read first.
  std::vector<std::pair<c10::StorageImpl*, std::uint64_t>> wanted;
  const auto visit = [&](offload::Uses& uses, std::uint64_t distance) {
    auto& entry = static_cast<Entry&>(uses);
    const bool is_due = entry.place == kHome && !entry.was_read_in_vain && !entry.weak.expired();
    if (!is_due && entry.place != kArriving) return true;
    if (ahead && ahead + entry.bytes > window) return false;
    if (is_due) wanted.emplace_back(entry.impl(), distance);
    ahead += entry.bytes;
    return true;
  };
  order_.for_each_upcoming(visit);
  if (unforeseen) order_.for_each_neighbour(*unforeseen, visit);
  for (const auto& [storage, distance] : wanted) {
    Entry* entry = find(storage);
    if (!entry || entry->weak.expired()) continue;
    refresh(*entry);
    if (entry->place != kHome || !can_move(*entry)) continue;
    const std::size_t needed = entry->bytes + growth;
    const auto lack = [&] { return std::int64_t(recorder_.live_bytes() + needed) - job.limit; };
    if (const std::int64_t more = lack() - std::int64_t(leaving_bytes_); more > 0) {
      // It takes the place only of what is needed much later.
      if (!evict(job, 0, more, 2 * distance + UseOrder::kRecentOps))
        next_read_ahead_ = order_.now() + 2;
    }
    // A copy that began some ops ago has had time to finish.
    while (lack() > 0 && !leaving_.empty() && leaving_.front()->copied_at + 2 <= order_.now()) {
      finish_leaving();
    }
    entry = find(storage);
    if (lack() > 0 || !entry || !start_arriving(&job, *entry)) return;
    entry->expected_at = order_.now();
  }
}

DevicePager::Running::Running(Recorder& recorder, std::vector<Operand> operands, Facts facts)
    : recorder_(recorder), operands_(std::move(operands)), facts_(facts), outer_(innermost) {
  DevicePager& pager = recorder.pager;
  std::optional<Recorder::Lock> lock(std::in_place, recorder);
  const std::shared_ptr<Job> job = recorder.job();
  const bool must_hold = facts.holds_addresses || captures || !pager.is_on_own_stream();
  pager.order_.begin_op();
  pager.watch_again();
  // Any other op that is running has taken its operands' addresses already.
  c10::SmallVector<Entry*, 8> own;
  std::size_t missing = 0, total = 0;
  const Entry* unforeseen = nullptr;
  for (const Operand& operand : operands_) {
    Entry* const entry = pager.track(operand.storage);
    if (!entry) continue;
    const bool is_first = !entry->running_ops++;
    if (is_first) own.push_back(entry);
    if (operand.is_skimmed) {
      pager.end_copy(*entry, /*moves=*/entry->place == kArriving);
      continue;
    }
    const bool is_away = entry->place == kHome || entry->place == kArriving;
    pager.order_.note_use(*entry);
    entry->was_read_in_vain = false;
    if (is_away && !pager.order_.is_periodic(*entry)) unforeseen = entry;
    if (entry->place == kLeaving) pager.end_copy(*entry, /*moves=*/false);
    missing += entry->bytes * (is_first && entry->place == kHome && !entry->is_held);
    total += entry->bytes * is_first;
  }
  // Fetching what cannot all stay would move each byte twice. The op then runs from the host.
  const bool may_fetch = job && !captures && (job->is_soft || std::int64_t(total) < job->limit);
  lock.reset();
  try {
    recorder.make_room(facts.growth + missing * may_fetch);
    lock.emplace(recorder);
    for (const Operand& operand : operands_) {
      Entry* const entry = pager.find(operand.storage.unsafeGetStorageImpl());
      if (!entry) continue;
      const bool is_own = entry->place == kHome && std::count(own.begin(), own.end(), entry);
      if (must_hold) pager.hold(*entry, is_own);
      const auto needed = static_cast<std::int64_t>(entry->bytes + facts.growth);
      if (may_fetch && is_own && !operand.is_skimmed && entry->place == kHome && !entry->is_held &&
          std::int64_t(recorder.live_bytes()) + needed <= job->limit &&
          pager.start_arriving(job.get(), *entry)) {
        job->copy_seconds += static_cast<double>(entry->bytes) * pager.seconds_per_byte_;
      }
    }
    if (job && !must_hold) pager.read_ahead(*job, facts.growth, unforeseen);
    for (const Operand& operand : operands_) {
      Entry* const entry = pager.find(operand.storage.unsafeGetStorageImpl());
      if (entry) pager.end_copy(*entry, /*moves=*/true);
      if (entry && (operand.is_written || !facts.is_known)) entry->home = nullptr;
    }
  } catch (...) {
    lock.emplace(recorder);
    for (const Operand& operand : operands_) {
      pager.finish_use(operand.storage.unsafeGetStorageImpl());
    }
    throw;
  }
  innermost = this;
}

void DevicePager::finish_use(c10::StorageImpl* storage) {
  Entry* const entry = find(storage);
  // The op may have made a small storage large enough to be tracked.
  if (!entry || !entry->running_ops || --entry->running_ops) return;
  if (!watch(*entry)) entry->home = nullptr;
}

DevicePager::Running::~Running() {
  innermost = outer_;
  const Recorder::Lock lock(recorder_);
  for (const Operand& operand : operands_) {
    recorder_.pager.finish_use(operand.storage.unsafeGetStorageImpl());
  }
  for (const auto& storage : temporaries_) recorder_.pager.finish_use(storage._unsafe_get_target());
}

void DevicePager::Running::note_results(c10::ArrayRef<c10::IValue> results) {
  const Recorder::Lock lock(recorder_);
  DevicePager& pager = recorder_.pager;
  const bool must_hold = facts_.holds_addresses || captures || !pager.is_on_own_stream();
  for_each_tensor(results, [&](const at::Tensor& tensor, Position) {
    if (!is_plain(tensor) || tensor.device() != recorder_.device) return;
    Entry* const entry = pager.track(tensor.storage());
    if (!entry) return;
    if (must_hold) pager.hold(*entry, /*may_fetch=*/false);
    if (outer_ && &outer_->recorder_ == &recorder_) {
      // The kernel that has called this op may keep the result's address until it returns.
      ++entry->running_ops;
      outer_->temporaries_.push_back(entry->weak);
    } else if (!entry->running_ops) {
      pager.watch(*entry);
    }
  });
}

}  // namespace memstow::recorder

// The recorders, their locks, and the storages that they follow.
#include "hooks/recorder/recorder.h"

#include <pthread.h>

#include "hooks/recorder/slot.h"

namespace memstow::recorder {
namespace {

constexpr std::size_t kMostDevices = 129;
std::atomic<Recorder*> recorders[kMostDevices];

thread_local std::shared_ptr<Job> entered_job;
thread_local int lock_depth = 0;

}  // namespace

Recorder::Lock::Lock(Recorder& recorder, bool may_release)
    : recorder_(recorder), may_release_(may_release) {
  recorder.mutex_.lock();
  ++lock_depth;
}

Recorder::Lock::~Lock() {
  std::vector<c10::Storage> released;
  if (--lock_depth == 0 && may_release_) released.swap(recorder_.released_);
  recorder_.mutex_.unlock();
}

bool Recorder::Lock::is_taken() { return lock_depth > 0; }

Recorder::Recorder(c10::Device on, ReadLiveBytes read, void* allocator)
    : device(on),
      stream(c10::Stream::DEFAULT, on),
      evictor(tape, on.is_cpu() ? tape::kCheckCostOnCpu : tape::kCheckCostOnAccelerator),
      read_live_bytes_(read),
      allocator_(allocator) {}

// Python's lock keeps two threads from calling this at once.
Recorder& Recorder::open(c10::Device device, ReadLiveBytes read, void* allocator) {
  if (Recorder* const found = find(device)) return *found;
  if (!recorders[0]) {
    pthread_atfork([] { for_each([](Recorder& each) { each.mutex_.lock(); }); },
                   [] { for_each([](Recorder& each) { each.mutex_.unlock(); }); },
                   [] {
                     // A child, such as a data worker, records only once it calls a model itself.
                     entered_job = nullptr;
                     for_each([](Recorder& each) {
                       new (&each.mutex_) std::recursive_mutex;
                       each.latest_job_ = nullptr;
                     });
                   });
  }
  auto* const place = std::find(recorders, recorders + kMostDevices - 1, nullptr);
  return *(*place = new Recorder(device, read, allocator));
}

Recorder* Recorder::at(std::size_t index) {
  return recorders[index].load(std::memory_order_acquire);
}

Recorder* Recorder::find(c10::Device device) {
  Recorder* found = nullptr;
  for_each([&](Recorder& each) {
    if (each.device == device || (device.is_cpu() && each.device.is_cpu())) found = &each;
  });
  return found;
}

void Recorder::stand_by(std::shared_ptr<Job> job) {
  const Lock lock(*this);
  latest_job_ = std::move(job);
}

void Recorder::enter(std::shared_ptr<Job> job) {
  const Lock lock(*this);
  latest_job_ = entered_job = std::move(job);
  is_bystander = false;
  credit_ = 0;
}

Job* Recorder::job_of_thread() { return entered_job.get(); }

const std::shared_ptr<Job>& Recorder::job() {
  const bool is_own = entered_job && &entered_job->recorder == this && entered_job->mode != kIdle;
  return is_own ? entered_job : latest_job_;
}

TensorStorage* Recorder::find(c10::StorageImpl* storage) {
  const auto found = followed_.find(storage);
  return found == followed_.end() ? nullptr : found->second;
}

TensorStorage& Recorder::follow(const c10::Storage& storage, tape::Reason reason,
                                tape::Place place) {
  const auto made = std::make_shared<TensorStorage>(*this, storage);
  made->is_older = reason == tape::Reason::kOlder;
  tape.add(made, storage.nbytes(), reason, place);
  followed_[made->impl()] = made.get();
  return *made;
}

void Recorder::forget(TensorStorage& storage) { followed_.erase(storage.impl()); }

void Recorder::at_barrier(c10::StorageImpl* impl) {
  before_raw_write(impl);
  Recorder* const recorder = impl->device().is_cpu() ? nullptr : find(impl->device());
  if (recorder) recorder->pager.hold_for_extension(impl);
}

void Recorder::before_raw_write(c10::StorageImpl* impl) {
  Recorder* const recorder = find(impl->device());
  if (!recorder) return;
  const Lock lock(*recorder, /*may_release=*/false);
  recorder->pager.before_raw_write(impl);
  TensorStorage* const storage = recorder->find(impl);
  if (!storage) return;
  const std::shared_ptr<TensorStorage> keep_alive = storage->shared_from_this();
  if (!storage->running_ops) recorder->before_write(*storage, tape::Reason::kRawKernel);
  // Until the old bytes are safe, any other writer has to stop at the barrier too.
  storage->unwatch();
}

void Recorder::before_write(TensorStorage& storage, tape::Reason reason) {
  if (borrowed.count(storage.impl())) return;
  const std::shared_ptr<TensorStorage> keep_alive = storage.shared_from_this();
  while (!storage.snapshots.empty()) storage.snapshots.back()->take_own_copy();
  if (!storage.value) return;
  Job* const current = job().get();
  tape.overwrite(storage, reason, current ? current->place : 0, current && current->is_in_update);
  if (current && !current->is_in_backward && reason != tape::Reason::kNotWorthIt && storage.value) {
    note_if_kept(storage, *current);
  }
}

void Recorder::note_if_kept(TensorStorage& storage, Job& job) {
  const tape::Value& value = *storage.value;
  const bool has_reason =
      value.reason != tape::Reason::kOlder && value.reason != tape::Reason::kNotWorthIt;
  const bool is_large = static_cast<std::int64_t>(value.bytes) * 32 >= job.largest_saved_bytes &&
                        value.bytes >= tape::kLeastDroppedBytes;
  if (!value.maker && has_reason && is_large && !storage.saves.empty()) {
    job.kept[module_of(value.place)] = value.reason;
  }
}

}  // namespace memstow::recorder

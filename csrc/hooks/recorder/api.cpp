// What Python calls, through ctypes. It holds Python's lock meanwhile, and nothing may be thrown.
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cstring>

#include "hooks/hook_api.h"
#include "hooks/recorder/deferred.h"
#include "hooks/recorder/dispatch.h"
#include "hooks/recorder/op_logger.h"
#include "hooks/recorder/paging.h"
#include "hooks/recorder/recorder.h"
#include "hooks/recorder/slot.h"
#include "hooks/recorder/trial.h"

#define MEMSTOW_EXPORT extern "C" __attribute__((visibility("default")))

namespace memstow::recorder {
namespace {

using Handle = std::shared_ptr<Job>;

Recorder* host_recorder = nullptr;

template <typename Body>
const char* error_of(Body body) {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    message = error.what();
  }
  return message.c_str();
}

void* allocate_on_host(std::size_t bytes, void* (*allocate)(std::size_t)) {
  host_recorder->before_allocation(bytes);
  void* block = allocate(bytes);
  while (!block && host_recorder->free_after_failure(bytes)) block = allocate(bytes);
  if (block && garbage_byte() >= 0) std::memset(block, garbage_byte(), bytes);
  return block;
}

}  // namespace

MEMSTOW_EXPORT void memstow_add_rule(const char* op_name, std::uint32_t rules) {
  add_rule(op_name, rules);
}

// Returns null, or the reason for failure.
MEMSTOW_EXPORT const char* memstow_install_recorder(const MemstowPagerApi* pager) {
  paging::pager = pager;
  return error_of([] { install_dispatch(), install_slots(); });
}

MEMSTOW_EXPORT bool memstow_has_write_barrier() { return MEMSTOW_WRITE_BARRIER; }

// `set_gate` is the hook's, for the CPU.
MEMSTOW_EXPORT Handle* memstow_open_job(const char* device, Recorder::ReadLiveBytes read,
                                        void* allocator, void (*set_gate)(MemstowGate)) {
  Recorder& recorder = Recorder::open(c10::Device(device), read, allocator);
  if (set_gate) host_recorder = &recorder, set_gate(&allocate_on_host);
  return new Handle(std::make_shared<Job>(recorder));
}

MEMSTOW_EXPORT Panel* memstow_panel(Handle* job) { return job->get(); }

MEMSTOW_EXPORT void memstow_set_offload(Handle* job, void* callable) { (*job)->offload = callable; }

MEMSTOW_EXPORT void memstow_close_job(Handle* job) {
  (*job)->mode = kIdle;
  (*job)->is_paged = false;
  (*job)->offload = nullptr;
  // A copy that is under way keeps its storage alive.
  if (!Recorder::Lock::is_taken() && !DevicePager::captures) {
    error_of([&] {
      const Recorder::Lock lock((*job)->recorder);
      (*job)->recorder.pager.finish_copies();
    });
  }
  delete job;
}

// Makes the job this thread's, and sends the thread's ops through the recorder or past it.
MEMSTOW_EXPORT void memstow_enter(Handle* job, bool sees_ops) {
  Recorder& recorder = (*job)->recorder;
  recorder.enter(*job);
  const Recorder::Lock lock(recorder);
  // The pager's homes and copies are ordered by the stream that it began on.
  if (!recorder.tape.has_saves() && !recorder.device.is_cpu() && !recorder.pager.is_at_work()) {
    const c10::Stream earlier = recorder.stream;
    recorder.stream =
        c10::impl::VirtualGuardImpl(recorder.device.type()).getStream(recorder.device);
    recorder.pager.was_blind |= recorder.stream != earlier;
  }
  // Writes must be seen for as long as anything could be recomputed.
  sees_ops |= recorder.tape.has_saves();
  Recorder::for_each([&](Recorder& each) { sees_ops |= each.pager.is_at_work(); });
  Recorder::for_each([&](Recorder& each) { each.pager.was_blind |= !sees_ops; });
  c10::impl::tls_set_dispatch_key_included(kKey, sees_ops);
}

// Makes the job the one for ops on its device, and leaves the thread's own job as it is.
MEMSTOW_EXPORT void memstow_stand_by(Handle* job) { (*job)->recorder.stand_by(*job); }

// `callable` takes the index of an accelerator, before the first op on it. Python owns it.
MEMSTOW_EXPORT void memstow_set_on_new_device(void* callable) {
  Recorder::set_on_new_device(callable);
}

// Lets the pagers see this thread's ops.
MEMSTOW_EXPORT void memstow_page_thread() {
  Recorder::is_bystander = !Recorder::job_of_thread();
  c10::impl::tls_set_dispatch_key_included(kKey, true);
}

// Starts to log this thread's ops, unless the CPU has had a job. Call it once.
MEMSTOW_EXPORT OpLogger* memstow_start_log(Recorder::ReadLiveBytes read, void* allocator,
                                           void (*set_gate)(MemstowGate)) {
  if (host_recorder) return nullptr;
  OpLogger& logger = OpLogger::start(read, allocator);
  set_gate(&OpLogger::allocate);
  memstow_page_thread();
  return &logger;
}

// These three do nothing on another thread, or once the log has stopped. The first is needed since
// leaving inference mode puts back the thread's earlier keys.
MEMSTOW_EXPORT void memstow_resume_log() {
  if (OpLogger::of_thread() && !host_recorder) memstow_page_thread();
}

MEMSTOW_EXPORT void memstow_mark_log(int kind) {
  error_of([&] {
    if (OpLogger* const logger = OpLogger::of_thread()) logger->mark(MemstowEventKind(kind));
  });
}

MEMSTOW_EXPORT void memstow_stop_log() {
  error_of([] {
    if (OpLogger* const logger = OpLogger::of_thread()) logger->stop();
  });
}

// Null while the log is still being written.
MEMSTOW_EXPORT const void* memstow_read_log(OpLogger* logger, std::size_t* bytes) {
  if (logger->is_on()) return nullptr;
  *bytes = logger->events().size() * sizeof(MemstowEvent);
  return logger->events().data();
}

// Call this with 1 before a graph's capture begins, and with -1 when it has ended.
MEMSTOW_EXPORT const char* memstow_note_capture(int change) {
  return error_of([&] {
    Recorder::for_each([](Recorder& each) {
      const Recorder::Lock lock(each);
      each.pager.finish_copies();
    });
    DevicePager::captures += change;
    c10::impl::tls_set_dispatch_key_included(kKey, true);
  });
}

// Keeps a storage at its address for good, since something else is about to hold that.
MEMSTOW_EXPORT const char* memstow_hold_address(c10::StorageImpl* storage) {
  return error_of([&] {
    Recorder* const recorder =
        storage->device().is_cpu() ? nullptr : Recorder::find(storage->device());
    if (!recorder) return;
    const c10::Storage held(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage));
    const DevicePager::Running holding(*recorder, {{held, true}},
                                       {0, true, /*holds_addresses=*/true});
  });
}

MEMSTOW_EXPORT void memstow_watch_again() {
  Recorder::for_each([](Recorder& each) {
    const Recorder::Lock lock(each, /*may_release=*/false);
    each.pager.watch_again();
  });
}

MEMSTOW_EXPORT const char* memstow_make_room(Handle* job, std::size_t bytes) {
  return error_of([&] { (*job)->recorder.make_room(bytes); });
}

MEMSTOW_EXPORT const char* memstow_bring_back(Handle* job) {
  return error_of([&] {
    const Recorder::Lock lock((*job)->recorder);
    (*job)->recorder.pager.bring_back();
  });
}

// Of this tensor's storage on an accelerator, or with null of all.
MEMSTOW_EXPORT std::size_t memstow_offloaded_bytes(Handle* job, c10::TensorImpl* tensor) {
  const DevicePager& pager = (*job)->recorder.pager;
  if (!tensor) return pager.offloaded_bytes();
  return pager.is_offloaded(tensor->storage().unsafeGetStorageImpl()) ? tensor->storage().nbytes()
                                                                      : 0;
}

MEMSTOW_EXPORT std::size_t memstow_pinned_bytes(Handle* job) {
  return (*job)->recorder.pager.homes.pinned_bytes();
}

// Forgets what no backward pass can need. Call it before and after one, and before a new pass.
MEMSTOW_EXPORT void memstow_trim(Handle* job, bool begins_pass) {
  Recorder& recorder = (*job)->recorder;
  const Recorder::Lock lock(recorder);
  (*job)->recomputed_seconds = 0;
  recorder.tape.trim();
  if (begins_pass) recorder.tape.begin_pass(), recorder.evictor.begin_pass();
}

MEMSTOW_EXPORT void memstow_cut(Handle* job) {
  const Recorder::Lock lock((*job)->recorder);
  (*job)->recorder.tape.cut();
}

MEMSTOW_EXPORT const char* memstow_finish_checks(Handle* job) {
  return error_of([&] { (*job)->recorder.finish_checks(**job); });
}

MEMSTOW_EXPORT std::size_t memstow_droppable_bytes(Handle* job) {
  const Recorder::Lock lock((*job)->recorder);
  std::size_t bytes = 0;
  for (const auto& storage : (*job)->recorder.tape.storages()) {
    if (tape::can_drop(*storage)) bytes += storage->value->bytes;
  }
  return bytes;
}

MEMSTOW_EXPORT void memstow_note_weight(Handle* job, c10::TensorImpl* weight, bool is_borrowed) {
  Recorder& recorder = (*job)->recorder;
  const Recorder::Lock lock(recorder);
  (is_borrowed ? recorder.borrowed : recorder.weights).add(weight->storage());
}

// Lets the pager move the bytes of a tensor that it has not seen being made.
MEMSTOW_EXPORT void memstow_adopt(Handle* job, c10::TensorImpl* tensor) {
  Recorder& recorder = (*job)->recorder;
  if (recorder.device.is_cpu())
    return void(paging::adopt(*tensor->storage().unsafeGetStorageImpl()));
  const Recorder::Lock lock(recorder);
  recorder.pager.adopt(tensor->storage());
}

MEMSTOW_EXPORT void memstow_mark_deferred(c10::TensorImpl* tensor) { mark_deferred(*tensor); }

MEMSTOW_EXPORT const char* memstow_make_ordinary(c10::TensorImpl* tensor, c10::TensorImpl* source) {
  return error_of([&] { make_ordinary(*tensor, source->storage()); });
}

// For the writes that no barrier sees, which Python reports.
MEMSTOW_EXPORT const char* memstow_before_raw_write(c10::StorageImpl* storage) {
  return error_of([&] { Recorder::before_raw_write(storage); });
}

// If only this tensor and its snapshot slot hold a storage, lets the caller write over it.
MEMSTOW_EXPORT bool memstow_take_snapshot(Handle* job, c10::TensorImpl* tensor) {
  Recorder& recorder = (*job)->recorder;
  const Recorder::Lock lock(recorder);
  TensorStorage* const storage = recorder.find(tensor->storage().unsafeGetStorageImpl());
  const bool is_alone = storage && storage->snapshots.size() == 1 && storage->saves.size() == 1 &&
                        storage->other_holders() == 1;
  if (is_alone) storage->snapshots.clear();
  return is_alone;
}

// Fills rows with a module's number, how often it was recomputed, and why a tensor of it was kept.
// Returns how many there are. If they all fitted, it forgets them.
MEMSTOW_EXPORT std::size_t memstow_take_notes(Handle* job, std::int32_t (*rows)[3],
                                              std::size_t capacity) {
  const Recorder::Lock lock((*job)->recorder);
  std::map<std::int32_t, std::pair<std::int32_t, std::int32_t>> notes;
  for (const auto& [place, times] : (*job)->recomputed) notes[module_of(place)].first += times;
  for (const auto& [module, reason] : (*job)->kept) notes[module].second = std::int32_t(reason);
  for (const std::int32_t module : (*job)->distrusted) {
    notes[module].second = std::int32_t(tape::Reason::kFailedCheck);
  }
  if (notes.size() > capacity) return notes.size();
  (*job)->recomputed.clear();
  (*job)->kept.clear();
  for (const auto& [module, note] : notes) {
    (*rows)[0] = module, (*rows)[1] = note.first, (*rows)[2] = note.second;
    ++rows;
  }
  return notes.size();
}

}  // namespace memstow::recorder

// Makes room for an allocation, with the cheapest lever first.
#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/StreamGuard.h>

#include "hooks/recorder/call.h"
#include "hooks/recorder/paging.h"
#include "hooks/recorder/recorder.h"

// Python's headers may not be installed. These belong to its stable ABI.
extern "C" {
void* PyGILState_GetThisThreadState();
int PyGILState_Ensure();
void PyGILState_Release(int);
void* PyObject_CallFunction(void*, const char*, ...);
void PyErr_Fetch(void**, void**, void**);
void PyErr_Restore(void*, void*, void*);
int Py_AddPendingCall(int (*)(void*), void*);
void Py_DecRef(void*);
}

namespace memstow::recorder {
namespace {

// The live bytes are read at least this often, so that the peak's figures are about right.
constexpr std::int64_t kMostCredit = 256 * 1024;
// Nested recomputing may take this many times the forward pass. A pass that is over its limit gets
// less, so that the peak that it finds is one that a later pass can keep to.
constexpr double kMostPasses = 12, kMostPassesOverLimit = 4;
// Beyond that, the limit rises by this share for each further forward pass.
constexpr double kRisePerPass = 0.05;

thread_local double seconds_on_room = 0;
thread_local bool is_offloading = false;
std::atomic<void*> on_new_device = nullptr;
std::atomic<bool> is_announced[128];

void call_python(const std::atomic<void*>& function, std::int64_t bytes) {
  is_offloading = true;
  const OwnOps own;
  const int state = PyGILState_Ensure();
  void* const callable = function.load();
  if (void* const result = callable ? PyObject_CallFunction(callable, "L", bytes) : nullptr) {
    Py_DecRef(result);
  } else if (callable) {
    // An error, such as Ctrl-C, cannot cross the kernel that is allocating. Python raises it next.
    auto* error = new std::array<void*, 3>;
    PyErr_Fetch(&(*error)[0], &(*error)[1], &(*error)[2]);
    const auto raise = [](void* pointer) {
      const std::unique_ptr<std::array<void*, 3>> parts(static_cast<decltype(error)>(pointer));
      PyErr_Restore((*parts)[0], (*parts)[1], (*parts)[2]);
      return -1;
    };
    Py_AddPendingCall(raise, error);
  }
  PyGILState_Release(state);
  is_offloading = false;
}

// A kernel may allocate under a generator's lock, which another thread may be waiting for while it
// holds Python's.
bool may_call_python() {
  if (is_drawing() || !PyGILState_GetThisThreadState()) return false;
  std::mutex& mutex = at::detail::getDefaultCPUGenerator().unsafeGetGeneratorImpl()->mutex_;
  return std::unique_lock(mutex, std::try_to_lock).owns_lock();
}

c10::CachingAllocator::Stat allocator_stat(c10::Device device) {
  return c10::getDeviceAllocator(device.type())->getDeviceStats(device.index()).allocated_bytes[0];
}

}  // namespace

std::size_t Recorder::live_bytes() const {
  return read_live_bytes_ ? read_live_bytes_(allocator_) : allocator_stat(device).current;
}

std::size_t Recorder::allocated_bytes() const {
  return read_live_bytes_ ? 0 : allocator_stat(device).allocated;
}

double Recorder::seconds_making_room() { return seconds_on_room; }

std::int64_t Recorder::excess(const Job& job, std::size_t bytes) const {
  return static_cast<std::int64_t>(live_bytes() + bytes) - job.limit;
}

void Recorder::evict(Job& job, std::size_t bytes, double most_seconds_per_byte, bool is_nested) {
  const std::int64_t wanted = excess(job, bytes);
  if (wanted <= 0) return;
  std::optional<c10::StreamGuard> on_own_stream;
  if (!device.is_cpu()) on_own_stream.emplace(stream);
  const double start = seconds_now();
  const auto spare = std::size_t(std::max<std::int64_t>(job.limit, 0)) / tape::kLimitsPerSpare;
  job.dropped_bytes += evictor.evict({std::size_t(wanted), spare, most_seconds_per_byte, is_nested,
                                      std::size_t(job.least_dropped_bytes)});
  job.extra_seconds += seconds_now() - start;
}

void Recorder::make_room(std::size_t bytes, bool is_certain) {
  if (Lock::is_taken() || is_offloading || (DevicePager::captures && !device.is_cpu())) return;
  std::optional<Lock> lock(std::in_place, *this, /*may_release=*/false);
  const std::shared_ptr<Job> job = this->job();
  if (job && job->is_paged && !device.is_cpu()) return make_room_on_accelerator(*job, bytes);
  if (job && job->is_paged) return make_room_by_paging(lock, *job, bytes);
  if (!job || job->mode == kIdle) {
    credit_ = 256 * kMostCredit;
    return;
  }
  const bool has_movable = job->movable_bytes > 0 && !job->is_in_update;
  const bool is_own_thread = job_of_thread() == job.get() || !device.is_cpu();
  const bool can_offload = has_movable && is_own_thread && may_call_python();
  // A kernel's workers cannot offload, so some room is left for them.
  const std::size_t headroom = can_offload ? std::max<std::int64_t>(job->limit, 0) / 128 : 0;
  if (excess(*job, bytes + headroom) > 0) {
    const double start = seconds_now();
    tape.sweep();
    tape.release_unprofitable();
    if (can_offload) {
      evict(*job, bytes + headroom, job->offload_seconds_per_byte, /*is_nested=*/false);
      if (const std::int64_t wanted = excess(*job, bytes + headroom); wanted > 0) {
        lock.reset();
        call_python(job->offload, wanted);
        lock.emplace(*this, /*may_release=*/false);
      }
    }
    if (is_certain) drop_at_any_price(*job, bytes, has_movable && !can_offload);
    seconds_on_room += seconds_now() - start;
  }
  if (is_certain) note_usage(*job, bytes);
  credit_ -= static_cast<std::int64_t>(headroom);
}

// Drops what is cheaper than the pager's next bytes, and leaves the rest to the pager. The forecast
// in forecast/forecast.cpp asks the two in the same order.
void Recorder::make_room_by_paging(std::optional<Lock>& lock, Job& job, std::size_t bytes) {
  const MemstowOffer offer = paging::pager->offer();
  if (offer.is_on && (!job.is_exhausted || job.is_soft)) {
    job.limit = static_cast<std::int64_t>(std::min<std::size_t>(offer.limit_bytes, INT64_MAX));
  }
  if (excess(job, bytes + offer.reserve_bytes) > 0) {
    const double start = seconds_now();
    tape.sweep();
    tape.release_unprofitable();
    evict(job, bytes + offer.reserve_bytes,
          std::max(offer.seconds_per_byte, job.offload_seconds_per_byte), /*is_nested=*/false);
    lock.reset();
    const bool fits = paging::pager->make_room(bytes);
    lock.emplace(*this, /*may_release=*/false);
    // A large block that does not fit gets a file's pages.
    if (!fits && bytes >= paging::pager->least_block_bytes) bytes = 0;
    if (!fits) drop_at_any_price(job, bytes, /*has_other_lever=*/false);
    seconds_on_room += seconds_now() - start;
  }
  note_usage(job, bytes);
}

void Recorder::make_room_on_accelerator(Job& job, std::size_t bytes) {
  const auto lack = [&](std::size_t more) {
    const auto leaving = static_cast<std::int64_t>(pager.leaving_bytes());
    return static_cast<std::size_t>(std::max<std::int64_t>(excess(job, more) - leaving, 0));
  };
  // An op's growth is only a guess, so a little more is freed where that is easy.
  const std::size_t wanted = bytes + std::max<std::int64_t>(job.limit, 0) / 128 * !job.is_soft;
  if (const std::size_t early = wanted + pager.reserve_bytes(job); lack(early)) {
    tape.sweep();
    tape.release_unprofitable();
    if (early > pager.leaving_bytes()) {
      evict(job, early - pager.leaving_bytes(),
            std::max(pager.seconds_per_byte(), job.offload_seconds_per_byte), /*is_nested=*/false);
    }
    if (const std::size_t all = lack(early)) pager.evict(job, lack(bytes), all - lack(bytes));
  }
  while (excess(job, wanted) > 0 && pager.finish_leaving()) continue;
  if (excess(job, bytes) > 0) drop_at_any_price(job, bytes, /*has_other_lever=*/false);
  note_usage(job, bytes);
}

void Recorder::set_on_new_device(void* callable) {
  on_new_device = callable;
  for (std::atomic<bool>& each : is_announced) each = false;
}

void Recorder::announce(c10::Device device) {
  const auto index = static_cast<std::size_t>(device.index());
  if (!on_new_device || index >= std::size(is_announced) || is_announced[index]) return;
  if (is_offloading || Lock::is_taken()) return;
  call_python(on_new_device, device.index());
  is_announced[index] = true;
}

void Recorder::drop_at_any_price(Job& job, std::size_t bytes, bool has_other_lever) {
  constexpr double kAnyPrice = std::numeric_limits<double>::infinity();
  evict(job, bytes, kAnyPrice, /*is_nested=*/false);
  if (!job.is_soft) {
    evict(job, bytes, kAnyPrice, /*is_nested=*/true);
    if (excess(job, bytes) > 0) tape.release_expendable();
  }
  if (const std::int64_t left = excess(job, bytes); left > 0 && !has_other_lever) {
    job.is_exhausted = true;
    job.limit += left;
  }
}

void Recorder::note_recomputed(Job& job, double seconds) {
  job.recomputed_seconds += seconds;
  const double passes = job.is_exhausted ? kMostPassesOverLimit : kMostPasses;
  if (job.recomputed_seconds <= passes * tape.pass_seconds() || job.is_soft) return;
  job.is_exhausted = true;
  const double rise = kRisePerPass * seconds / tape.pass_seconds();
  job.limit += static_cast<std::int64_t>(rise * static_cast<double>(job.limit)) + 1;
}

void Recorder::note_usage(Job& job, std::size_t bytes) {
  const auto usage = static_cast<std::int64_t>(live_bytes() + bytes);
  credit_ = std::min(job.limit - usage, kMostCredit);
  if (usage <= job.peak_bytes) return;
  job.peak_bytes = usage;
  job.activations_at_peak = static_cast<std::int64_t>(tape.activation_bytes());
  job.movable_at_peak = job.movable_bytes;
  job.progress_at_peak = job.is_in_backward ? tape.progress() : 0;
}

bool Recorder::free_after_failure(std::size_t bytes) {
  if (Lock::is_taken() || is_offloading) return false;
  std::shared_ptr<Job> job;
  const std::size_t before = live_bytes();
  {
    const Lock lock(*this, /*may_release=*/false);
    job = this->job();
    if (!job || (job->mode == kIdle && !job->is_paged)) return false;
    // The device has less room than the limit supposed, so the rest of the pass aims lower.
    job->limit = std::min(job->limit, static_cast<std::int64_t>(before - before / 8));
  }
  make_room(bytes);
  return live_bytes() < before;
}

}  // namespace memstow::recorder

#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <chrono>
#include <mutex>
#include <unordered_map>

#include "hooks/recorder/device_pager.h"
#include "hooks/recorder/job.h"
#include "hooks/recorder/tensor_storage.h"
#include "tape/eviction.h"

namespace memstow::recorder {

inline double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Storages that are known by their identity. It does not keep their bytes alive.
class StorageSet {
 public:
  void add(const c10::Storage& storage) {
    if (known_.size() > sweep_at_) {
      for (auto each = known_.begin(); each != known_.end();) {
        each = each->second.expired() ? known_.erase(each) : std::next(each);
      }
      sweep_at_ = 2 * known_.size() + 64;
    }
    known_.emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl());
  }
  bool count(c10::StorageImpl* storage) const { return !known_.empty() && known_.count(storage); }

 private:
  // The weak reference keeps the address from being used again.
  std::unordered_map<c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>> known_;
  std::size_t sweep_at_ = 0;
};

// What an op took when it last ran with the same shapes.
struct Cost {
  double seconds = 0;
  std::size_t growth = 0;
  bool is_timed = false;
  // An accelerator's ops are timed by events, which are read when the op next runs.
  std::optional<c10::Event> start, end;
};

// One device's tape, which all of its jobs share. It is never destroyed.
//
// Any thread may take its lock, with or without Python's: an allocation, a write barrier or a
// slot's destructor can happen anywhere. So nothing that needs Python's lock may run under it, and
// no kernel on the CPU, whose workers allocate.
class Recorder {
 public:
  // Takes the lock. At its end it lets go of the storages that were set aside meanwhile.
  class Lock {
   public:
    // `may_release` is false where waiting for Python's lock could deadlock.
    explicit Lock(Recorder& recorder, bool may_release = true);
    Lock(const Lock&) = delete;
    ~Lock();
    // Whether this thread is already changing some tape, and so must not evict.
    static bool is_taken();

   private:
    Recorder& recorder_;
    const bool may_release_;
  };

  using ReadLiveBytes = std::size_t (*)(void* allocator);

  // Without `read`, the live bytes come from PyTorch's own allocator.
  static Recorder& open(c10::Device device, ReadLiveBytes read, void* allocator);
  static Recorder* find(c10::Device device);
  template <typename Visit>
  static void for_each(Visit visit) {
    for (std::size_t index = 0; Recorder* const each = at(index); ++index) visit(*each);
  }
  // Gives a device that has no job yet to Python, which may open one.
  static void announce(c10::Device device);
  // Each device is announced once more after this.
  static void set_on_new_device(void* callable);
  static void at_barrier(c10::StorageImpl* storage);
  static void before_raw_write(c10::StorageImpl* storage);

  // Makes a job this thread's, and the one for threads that have none.
  void enter(std::shared_ptr<Job> job);
  // The latter alone.
  void stand_by(std::shared_ptr<Job> job);
  // Whether this thread's ops are seen only for the pagers' sake, and so are never recorded.
  static inline thread_local bool is_bystander = false;
  // The job that this thread entered last, or null.
  static Job* job_of_thread();

  // These need the lock.
  const std::shared_ptr<Job>& job();
  TensorStorage* find(c10::StorageImpl* storage);
  TensorStorage& follow(const c10::Storage& storage, tape::Reason reason, tape::Place place);
  void before_write(TensorStorage& storage, tape::Reason reason);
  void note_if_kept(TensorStorage& storage, Job& job);
  void forget(TensorStorage& storage);
  std::shared_ptr<Cost> cost_of(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
                                std::size_t kind);
  void release_later(c10::Storage storage) { released_.push_back(std::move(storage)); }

  // These take it.
  // Frees memory until `bytes` more fit within the job's limit, or nothing more can be freed.
  // For bytes that are only a guess, it stops after the levers that are as cheap as offloading.
  void make_room(std::size_t bytes, bool is_certain = true);
  // The same, but quick while allocations are far from the limit.
  void before_allocation(std::size_t bytes) {
    const auto size = static_cast<std::int64_t>(bytes);
    if (credit_.fetch_sub(size, std::memory_order_relaxed) < size) make_room(bytes);
  }
  // Call this when memory has been taken without an allocation.
  void forget_credit() { credit_ = 0; }
  // For a device that has itself run out. Returns whether anything was freed.
  bool free_after_failure(std::size_t bytes);
  // Brings a dropped storage's bytes back.
  void recompute(const std::shared_ptr<TensorStorage>& storage, Job& job);
  // Reads the checks that an accelerator has made since the last call. Sets the job's fault.
  void finish_checks(Job& job);

  std::size_t live_bytes() const;
  // The bytes that have ever been allocated, or 0 if the allocator does not say.
  std::size_t allocated_bytes() const;
  // The seconds that this thread has spent on making room.
  static double seconds_making_room();

  const c10::Device device;
  // The stream that values are recomputed on. Whatever another stream touches is kept.
  c10::Stream stream;
  tape::Tape tape;
  tape::Evictor evictor;
  // Unused on the CPU, whose pager belongs to the heap.
  DevicePager pager{*this};
  // Weights, whose memory nobody writes to unseen even if it is mapped from a file.
  StorageSet weights;
  // Weights that are freed and gathered again, with the same bytes, before their backward pass.
  StorageSet borrowed;
  // For each kind of op that has had its trial, a bit for each result that failed it.
  std::unordered_map<std::size_t, std::uint64_t> trials;
  std::unordered_map<std::size_t, std::shared_ptr<Cost>> costs;

 private:
  Recorder(c10::Device device, ReadLiveBytes read, void* allocator);
  static Recorder* at(std::size_t index);
  void make_room_on_accelerator(Job& job, std::size_t bytes);
  std::int64_t excess(const Job& job, std::size_t bytes) const;
  void make_room_by_paging(std::optional<Lock>& lock, Job& job, std::size_t bytes);
  void evict(Job& job, std::size_t bytes, double most_seconds_per_byte, bool is_nested);
  void drop_at_any_price(Job& job, std::size_t bytes, bool has_other_lever);
  void note_recomputed(Job& job, double seconds);
  void note_usage(Job& job, std::size_t bytes);
  [[noreturn]] void fail(Job& job, Fault fault, const tape::Plan* plan);

  ReadLiveBytes read_live_bytes_;
  void* allocator_;
  std::recursive_mutex mutex_;
  std::unordered_map<c10::StorageImpl*, TensorStorage*> followed_;
  std::vector<c10::Storage> released_;
  std::shared_ptr<Job> latest_job_;
  // How much may be allocated before the live bytes are read again.
  std::atomic<std::int64_t> credit_ = 0;
  at::Tensor has_differed_;
  std::set<std::int32_t> unchecked_modules_;
};

}  // namespace memstow::recorder

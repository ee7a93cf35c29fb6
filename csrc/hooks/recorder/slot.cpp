#include "hooks/recorder/slot.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "hooks/recorder/recorder.h"

namespace memstow::recorder {
namespace {

// While it only watches, a job reads the live bytes at one saved tensor in this many.
constexpr unsigned kSavesPerLook = 8;

void check_tripwire(Job& job) {
  thread_local unsigned saves = 0;
  if (job.tripwire == INT64_MAX || job.is_in_backward) return;
  // On the CPU, the allocator has kept the peak up to date.
  const bool is_passed =
      job.recorder.device.is_cpu()
          ? job.peak_bytes > job.tripwire
          : ++saves % kSavesPerLook == 0 && std::int64_t(job.recorder.live_bytes()) > job.tripwire;
  if (!is_passed) return;
  job.mode = kRecord;
  c10::impl::tls_set_dispatch_key_included(kKey, true);
}

}  // namespace

std::unique_ptr<torch::autograd::SavedVariableHooks> Slot::make_if_recording() {
  Job* const job = Recorder::job_of_thread();
  if (job && job->mode == kWatch) check_tripwire(*job);
  if (job && job->snapshot) return std::make_unique<Slot>();
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  // Under a dispatch mode, such as the compiler's, the tensors may not be real.
  if (Recorder::is_bystander || !keys.included_.has(kKey) ||
      c10::impl::TorchDispatchModeTLS::stack_len())
    return nullptr;
  return std::make_unique<Slot>();
}

void Slot::call_pack_hook(const at::Tensor& tensor) {
  version_ = tensor._version();
  Recorder* const recorder = is_plain(tensor) ? Recorder::find(tensor.device()) : nullptr;
  // An op's result must not be held through its own node, so this has none. It shares the version.
  if (recorder || tensor.grad_fn()) tensor_ = tensor.tensor_data();
  if (recorder && !is_newest_result(tensor)) input_.emplace(tensor.getIntrusivePtr());
  if (recorder) save(*recorder, tensor);
  // The program may give a weight another storage, and autograd would see that.
  if (!job_ && !tensor.grad_fn()) tensor_ = tensor;
}

void Slot::save(Recorder& recorder, const at::Tensor& tensor) {
  const Recorder::Lock lock(recorder);
  const std::shared_ptr<Job>& job = recorder.job();
  if (!job) return;
  TensorStorage* storage = recorder.find(storage_of(tensor));
  is_snapshot_ = job->snapshot == reinterpret_cast<std::int64_t>(tensor.unsafeGetTensorImpl());
  if (is_snapshot_ && !storage) {
    storage = &recorder.follow(tensor.storage(), tape::Reason::kNotWorthIt, job->place);
  }
  // If NumPy has had a view of it, this slot must not be taken for that view.
  const bool was_exported = !storage_of(tensor)->resizable() && storage_of(tensor)->allocator();
  if (was_exported && !storage)
    storage = &recorder.follow(tensor.storage(), tape::Reason::kOlder, 0);
  if (!storage || (storage->is_older && !is_snapshot_ && !was_exported)) return;
  job_ = job;
  storage_ = storage->shared_from_this();
  stamp_ = recorder.tape.save(*storage);
  storage->slots.push_back(this);
  ++job->slots;
  recorder.note_if_kept(*storage, *job);
  if (storage->value->maker) {
    job->largest_saved_bytes =
        std::max<std::int64_t>(job->largest_saved_bytes, storage->value->bytes);
  }
  if (is_snapshot_) {
    job->snapshot = 0;
    storage->snapshots.push_back(this);
    storage->watch();
    // NumPy may have a view of it, which no barrier sees.
    if (!storage->impl()->resizable()) take_own_copy();
  }
}

at::Tensor Slot::call_unpack_hook() {
  // Hooks turn off autograd's own check, so this repeats it, in its words.
  TORCH_CHECK(is_snapshot_ || tensor_._version() == version_,
              "one of the variables needed for gradient computation has been modified by an "
              "inplace operation: [",
              tensor_.toString(), "] is at version ", tensor_._version(), "; expected version ",
              version_, " instead.");
  if (!job_) return tensor_;
  Recorder& recorder = job_->recorder;
  if (Recorder::job_of_thread() != job_.get() && job_->mode != kIdle) recorder.enter(job_);
  // A second tensor on the storage keeps it from being dropped again while autograd uses it.
  at::Tensor tensor = tensor_.tensor_data();
  std::shared_ptr<TensorStorage> dropped;
  {
    const Recorder::Lock lock(recorder);
    ++job_->unpacks;
    if (!storage_) return tensor;
    recorder.tape.reach(*storage_, stamp_);
    if (storage_->is_dropped) dropped = storage_;
  }
  if (dropped) recorder.recompute(dropped, *job_);
  return tensor;
}

void Slot::take_own_copy() {
  const Geometry geometry(tensor_);
  c10::Storage shared = tensor_.storage();
  tensor_ = geometry.over(copy_of(shared));
  let_go();
  job_->recorder.release_later(std::move(shared));
}

void Slot::before_set_data(const at::Tensor& tensor) {
  Recorder* const recorder = is_plain(tensor) ? Recorder::find(tensor.device()) : nullptr;
  if (!recorder) return;
  // The first new reference is taken outside the lock, since that may need Python's.
  const at::Tensor held = tensor;
  const Recorder::Lock lock(*recorder);
  TensorStorage* const storage = recorder->find(storage_of(tensor));
  for (Slot* const slot : std::vector(storage ? storage->slots : std::vector<Slot*>())) {
    if (slot->is_snapshot_ || !slot->input_) continue;
    if (slot->input_->_unsafe_get_target() != tensor.unsafeGetTensorImpl()) continue;
    slot->let_go();
    slot->tensor_ = held;
  }
}

void Slot::let_go() {
  for (std::vector<Slot*>* const slots : {&storage_->slots, &storage_->snapshots}) {
    const auto found = std::find(slots->rbegin(), slots->rend(), this);
    if (found != slots->rend()) slots->erase(std::next(found).base());
  }
  job_->recorder.tape.unsave(*storage_, stamp_);
  storage_ = nullptr;
}

Slot::~Slot() {
  if (!job_) return;
  const Recorder::Lock lock(job_->recorder);
  --job_->slots;
  if (storage_) let_go();
}

}  // namespace memstow::recorder

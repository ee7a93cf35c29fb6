#include "hooks/recorder/tensor_storage.h"

#include "hooks/recorder/paging.h"
#include "hooks/recorder/recorder.h"

namespace memstow::recorder {
namespace {

// A storage keeps its Python object, which then counts as a user even if the program has let go.
bool has_idle_python_object([[maybe_unused]] const c10::StorageImpl& storage) {
#if MEMSTOW_TORCH < 210
  return false;
#else
  return storage.pyobj_slot()->has_unique_reference();
#endif
}

}  // namespace

std::ptrdiff_t TensorStorage::other_holders(bool is_in_use) const {
  const auto count = static_cast<std::ptrdiff_t>(weak_.use_count());
  const auto own = static_cast<std::ptrdiff_t>(saves.size()) + bool(strong_);
  // Only a storage that we hold is sure to outlive this look at its Python object.
  return count - own - ((own > 0 || is_in_use) && count > own && has_idle_python_object(*impl()));
}

bool TensorStorage::is_offloaded() const {
  return recorder_.device.is_cpu() && paging::has_offloaded_bytes(*impl());
}

void TensorStorage::set_held(bool is_now_held) {
  if (is_now_held) {
    if (!strong_) strong_ = lock();
    return;
  }
  if (!strong_) return;
  // Letting go may need Python's lock, so it waits. PyTorch's own allocators never need that.
  if (saves.empty() && !is_shared() && impl()->resizable()) {
    impl()->_mutable_data_ptr_no_checks().clear();
    is_dropped = true;
  }
  recorder_.release_later(std::move(strong_));
  strong_ = {};
}

void TensorStorage::drop() {
  // A new storage over the same bytes has no write barrier, and no Python object to keep count of.
  const c10::Device device = impl()->device();
  checksum = Checksum(c10::Storage(c10::Storage::use_byte_size_t(), impl()->nbytes(),
                                   c10::DataPtr(const_cast<void*>(impl()->data()), device)));
  impl()->set_data_ptr_noswap(c10::DataPtr(nullptr, device));
}

std::shared_ptr<tape::Storage> TensorStorage::copy() {
  c10::Storage bytes = copy_of(strong_);
  const auto made = std::make_shared<TensorStorage>(recorder_, bytes);
  made->strong_ = std::move(bytes);
  return made;
}

void TensorStorage::leave() {
  recorder_.forget(*this);
  unwatch();
}

void TensorStorage::unwatch() {
#if MEMSTOW_WRITE_BARRIER
  // The weak reference keeps the object itself valid, even if the storage has died.
  if (has_barrier_) impl()->clear_materializer();
#endif
  has_barrier_ = false;
}

void TensorStorage::watch() {
#if MEMSTOW_WRITE_BARRIER
  if (!value || impl()->has_materializer()) return;
  impl()->set_materializer(&Recorder::before_raw_write);
  has_barrier_ = true;
#endif
}

}  // namespace memstow::recorder

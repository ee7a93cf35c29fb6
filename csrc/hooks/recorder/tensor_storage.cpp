#include "hooks/recorder/tensor_storage.h"

#include <c10/core/impl/COW.h>

#include "hooks/recorder/paging.h"
#include "hooks/recorder/recorder.h"

namespace memstow::recorder {
namespace {

// A storage keeps its Python object, which then counts as a user even if the program has let go.
bool has_idle_python_object([[maybe_unused]] const c10::StorageImpl& storage) {
#if MEMSTOW_TORCH < 210
  return false;
#else
  // PyTorch's has_unique_reference() would wait for Python's lock under the recorder's. An object
  // begins with the low half of its count of references.
  const auto* count = reinterpret_cast<const std::uint32_t*>(storage.pyobj_slot()->load_pyobj());
  return count && __atomic_load_n(count, __ATOMIC_RELAXED) == 1;
#endif
}

}  // namespace

bool has_python_object([[maybe_unused]] const c10::StorageImpl& storage) {
#if MEMSTOW_TORCH < 210
  return false;
#else
  return storage.pyobj_slot()->load_pyobj();
#endif
}

#if MEMSTOW_WRITE_BARRIER
// A storage has room for one such function, and PyTorch's copy-on-write needs that for itself.
bool has_write_barrier(const c10::StorageImpl& storage) {
  return storage.has_materializer() && !c10::impl::cow::is_cow_data_ptr(storage.data_ptr());
}

bool set_write_barrier(c10::StorageImpl& storage) {
  if (!storage.has_materializer()) storage.set_materializer(&Recorder::at_barrier);
  return has_write_barrier(storage);
}

void clear_write_barrier(c10::StorageImpl& storage) {
  if (has_write_barrier(storage)) storage.clear_materializer();
}
#else
bool has_write_barrier(const c10::StorageImpl&) { return false; }
bool set_write_barrier(c10::StorageImpl&) { return false; }
void clear_write_barrier(c10::StorageImpl&) {}
#endif

std::ptrdiff_t TensorStorage::other_holders(bool is_in_use) const {
  const auto count = static_cast<std::ptrdiff_t>(weak_.use_count());
  const auto own = static_cast<std::ptrdiff_t>(saves.size()) + bool(strong_);
  // Only a storage that we hold is sure to outlive this look at its Python object.
  return count - own - ((own > 0 || is_in_use) && count > own && has_idle_python_object(*impl()));
}

bool TensorStorage::is_offloaded() const {
  return recorder_.device.is_cpu() ? paging::has_offloaded_bytes(*impl())
                                   : recorder_.pager.is_offloaded(impl());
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
  checksum = Checksum(storage_over(*impl()));
  impl()->set_data_ptr_noswap(c10::DataPtr(nullptr, impl()->device()));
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
  // The weak reference keeps the object itself valid, even if the storage has died.
  if (std::exchange(has_barrier_, false) && !recorder_.pager.needs_barrier(impl())) {
    clear_write_barrier(*impl());
  }
}

void TensorStorage::watch() {
  if (value) has_barrier_ = set_write_barrier(*impl());
}

}  // namespace memstow::recorder

#include "hooks/recorder/deferred.h"

#include <torch/csrc/autograd/variable.h>

namespace memstow::recorder {
namespace {

char deferred_mark;

}  // namespace

void mark_deferred(c10::TensorImpl& tensor) {
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  // C++ that is no op would otherwise get a null pointer.
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(
      "memstow has put off making these logits, and C++ that is no op cannot make them. Call "
      "their data_ptr() in Python first.");
  storage.set_data_ptr_noswap({nullptr, &deferred_mark, [](void*) {}, tensor.device()});
}

bool is_deferred(const c10::TensorImpl& tensor) {
  c10::StorageImpl* const storage = tensor.unsafe_storage().unsafeGetStorageImpl();
  return storage && storage->_mutable_data_ptr_no_checks().get_context() == &deferred_mark;
}

void make_ordinary(c10::TensorImpl& tensor, c10::Storage storage) {
  namespace autograd = torch::autograd;
  TORCH_INTERNAL_ASSERT(storage.nbytes() >= tensor.storage().nbytes());
  tensor.set_storage_keep_dtype(std::move(storage));
  tensor.set_python_dispatch(false);
  const at::Tensor whole(c10::intrusive_ptr<c10::TensorImpl>::reclaim_copy(&tensor));
  const autograd::DifferentiableViewMeta* const meta =
      autograd::impl::get_view_autograd_meta(whole);
  if (!meta || !meta->has_bw_view()) return;
  // After a write, autograd makes a subclass's view again by the calls that first made it, which is
  // wrong if a shape has changed in place. It makes an ordinary view from its strides.
  auto& view = const_cast<autograd::ViewInfo&>(meta->get_backward_view());
  if (view.base_.dtype() != whole.dtype() || whole.is_neg()) return;
  view.view_fn_ = nullptr;
  view.rev_view_fn_ = nullptr;
}

}  // namespace memstow::recorder

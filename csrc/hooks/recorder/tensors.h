#pragma once

#include <ATen/core/Tensor.h>

namespace memstow::recorder {

// A key below autograd and autocast. PyTorch reserves it for fake tensors in C++, which it does not
// use otherwise.
inline constexpr auto kKey = c10::DispatchKey::Fake;

// Whether a tensor's values are just the bytes of its storage.
inline bool is_plain(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kSpecial(
      {c10::DispatchKey::Python, c10::DispatchKey::Functionalize, c10::DispatchKey::ZeroTensor,
       c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::FuncTorchGradWrapper,
       c10::DispatchKey::Batched});
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  return impl.key_set().has(c10::DispatchKey::Dense) && !impl.key_set().has_any(kSpecial) &&
         !impl.is_meta() && impl.has_storage() && !impl.has_symbolic_sizes_strides();
}

inline c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

// Whether a tensor's elements take up every byte of its storage.
inline bool fills_storage(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.nbytes() == storage_of(tensor)->nbytes();
}

// A tensor without its bytes.
struct Geometry {
  explicit Geometry(const at::Tensor& tensor)
      : sizes(tensor.sizes()),
        strides(tensor.strides()),
        offset(tensor.storage_offset()),
        dtype(tensor.dtype()),
        is_conj(tensor.is_conj()),
        is_neg(tensor.is_neg()) {}
  Geometry(c10::IntArrayRef shape, c10::IntArrayRef steps, std::int64_t start, c10::ScalarType type)
      : sizes(shape), strides(steps), offset(start), dtype(c10::scalarTypeToTypeMeta(type)) {}

  at::Tensor over(c10::Storage storage) const {
    const c10::DispatchKeySet keys(c10::computeDispatchKey({}, c10::kStrided, storage.device()));
    at::Tensor tensor =
        at::detail::make_tensor_base<c10::TensorImpl>(std::move(storage), keys, dtype);
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(sizes), strides, offset);
    if (is_conj) tensor._set_conj(true);
    if (is_neg) tensor._set_neg(true);
    return tensor;
  }

  c10::SmallVector<std::int64_t, 4> sizes, strides;
  std::int64_t offset;
  caffe2::TypeMeta dtype;
  bool is_conj = false, is_neg = false;
};

// Hides the recorder's own ops from autograd, from the program's modes and from itself.
struct OwnOps {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset | c10::python_ks |
                                           c10::DispatchKeySet(kKey)};
};

// A second storage over some bytes, which owns nothing and has no write barrier.
inline c10::Storage storage_over(const void* data, std::size_t bytes, c10::Device device) {
  return {c10::Storage::use_byte_size_t(), bytes, c10::DataPtr(const_cast<void*>(data), device)};
}
inline c10::Storage storage_over(const c10::StorageImpl& storage) {
  return storage_over(storage.data(), storage.nbytes(), storage.device());
}
at::Tensor as_bytes(const c10::Storage& storage, std::int64_t start = 0);

c10::Storage new_storage(c10::Device device, std::size_t bytes);
// The copy has the same alignment, by which some kernels choose their path and so their rounding.
c10::Storage copy_of(const c10::Storage& storage);

// A checksum of every byte of a storage.
class Checksum {
 public:
  Checksum() = default;
  explicit Checksum(const c10::Storage& storage);

  // This waits for an accelerator.
  bool operator==(const Checksum& other) const;
  // For an accelerator: sets a flag there if the two differ, and does not wait.
  void note_difference(const Checksum& other, at::Tensor& flag) const;

 private:
  std::uint64_t hash_ = 0;
  at::Tensor sums_;
};

}  // namespace memstow::recorder

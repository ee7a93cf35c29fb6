#include "host_call.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include "allocators.h"
#include "generator.h"

namespace sim {
namespace {

c10::Storage host_storage(const c10::Storage& storage) {
  return {c10::Storage::use_byte_size_t(), storage.nbytes(),
          c10::DataPtr(const_cast<void*>(storage.data()), c10::kCPU), c10::GetDefaultCPUAllocator(),
          /*resizable=*/true};
}

at::Tensor tensor_like(const at::Tensor& like, c10::Storage storage) {
  const auto key =
      storage.device().is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::PrivateUse1;
  at::Tensor tensor = at::detail::make_tensor_base<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                      like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// These make a GPU's host wait, because their results' values or sizes come back to it.
bool makes_host_wait(const c10::OperatorHandle& op) {
  return op.hasTag(at::Tag::data_dependent_output) ||
         (op.hasTag(at::Tag::dynamic_output_shape) && op.schema().name() != "aten::index");
}

class HostCall {
 public:
  explicit HostCall(const c10::OperatorHandle& op) : op_(op), name_(op.schema().name().c_str()) {}

  void run(torch::jit::Stack& stack) {
    const auto& arguments = op_.schema().arguments();
    c10::IValue* first = stack.data() + stack.size() - arguments.size();
    for (size_t index = 0; index < arguments.size(); ++index) {
      const c10::AliasInfo* alias = arguments[index].alias_info();
      // A GPU also takes a list of indices from the CPU.
      const bool may_be_on_host = arguments[index].name() == "indices" && first[index].isList();
      first[index] = to_host(first[index], alias && alias->isWrite(), may_be_on_host);
    }
    const c10::Device device = device_.value_or(c10::Device(kType, current_device()));
    TORCH_CHECK(!has_host_tensor_, "Expected all tensors to be on the same device, but ", name_,
                " found at least two devices, ", device, " and cpu!");
    for (size_t index = 0; index < arguments.size(); ++index) {
      if (arguments[index].name() == "generator") first[index] = generator(first[index], device);
    }
    const c10::DeviceGuard guard(device);
    const c10::Stream stream = current_stream(device.index());
    Timeline& timeline = Timeline::get();
    timeline.launch(stream, operands_, name_);
    timeline.count(&Counters::kernels, 1);
    double bytes = 0, bus_bytes = 0;
    for (const Operand& operand : operands_) {
      (timeline.is_pinned(operand.range.begin) ? bus_bytes : bytes) +=
          bytes_touched(operand, first);
    }
    timeline.count(&Counters::bytes_across_bus, int64_t(bus_bytes));
    const Speeds speeds = timeline.speeds;
    double flops = 0;
    if (speeds.flops &&
        (op_.schema().name() == "aten::mm" || op_.schema().name() == "aten::addmm") &&
        op_.schema().overload_name().empty()) {
      // Products that take a GPU milliseconds would take minutes here, so only their time is kept.
      const int left = op_.schema().name() == "aten::addmm";
      const at::Tensor one = first[left].toTensor(), other = first[left + 1].toTensor();
      flops = 2.0 * double(one.numel()) * double(other.size(1));
      torch::jit::drop(stack, arguments.size());
      stack.emplace_back(one.new_zeros({one.size(0), other.size(1)}));
    } else {
      // A GPU's kernels draw under their generator's lock, which others may rely on.
      std::unique_lock<std::mutex> drawing;
      if (generator_.defined()) drawing = std::unique_lock(generator_.mutex());
      op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    }
    take_over_resizes();
    for (auto result = stack.end() - op_.schema().returns().size(); result != stack.end();) {
      if (result->isTensor() && result->toTensor().defined()) bytes += result->toTensor().nbytes();
      *result = to_device(*result), ++result;
    }
    if (speeds.flops) {
      timeline.spend(stream, std::max({flops / speeds.flops, bytes / speeds.memory_bytes,
                                       bus_bytes / speeds.bus_bytes}));
    }
    if (makes_host_wait(op_)) timeline.wait_on_host(timeline.record(stream));
  }

 private:
  template <typename T>
  struct Pair {
    T device, host;
  };

  // Looking up rows reads only those.
  double bytes_touched(const Operand& operand, const c10::IValue* arguments) const {
    const bool is_table =
        &operand == operands_.data() && op_.schema().name() == "aten::index_select";
    if (!is_table || !operand.range.size) return double(operand.range.size);
    const int64_t rows = arguments[0].toTensor().size(arguments[1].toInt());
    return double(operand.range.size) / double(rows) * double(arguments[2].toTensor().numel());
  }

  template <typename Convert>
  static c10::IValue map_list(const c10::IValue& value, Convert convert) {
    c10::impl::GenericList list(value.toList().elementType());
    for (const c10::IValue& item : value.toListRef()) list.push_back(convert(item));
    return list;
  }

  c10::IValue to_host(const c10::IValue& value, bool is_written, bool may_be_on_host) {
    if (value.isDevice()) {
      if (value.toDevice().has_index()) note_device(value.toDevice());
      return c10::Device(c10::kCPU);
    }
    if (value.isTensorList() || value.isOptionalTensorList()) {
      return map_list(value, [&](auto& item) { return to_host(item, is_written, may_be_on_host); });
    }
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const at::Tensor& tensor = value.toTensor();
    if (tensor.is_cpu()) {
      has_host_tensor_ |= !may_be_on_host && (tensor.dim() > 0 || is_written);
      return value;
    }
    note_device(tensor.device());
    operands_.push_back({is_written ? range_to_write(tensor) : range_of(tensor), is_written});
    for (const auto& pair : tensors_) {
      if (pair.device.is_same(tensor)) return pair.host;
    }
    // Tensors that share a storage must still do so, for the kernel's checks of overlap.
    auto shared = std::ranges::find_if(
        storages_, [&](const auto& pair) { return pair.device.is_alias_of(tensor.storage()); });
    if (shared == storages_.end()) {
      shared = storages_.insert(shared, {tensor.storage(), host_storage(tensor.storage())});
    }
    return tensors_.emplace_back(tensor, tensor_like(tensor, shared->host)).host;
  }

  void note_device(c10::Device device) {
    TORCH_CHECK(!device_ || *device_ == device,
                "Expected all tensors to be on the same device, but ", name_,
                " found at least two devices, ", *device_, " and ", device, "!");
    device_ = device;
  }

  at::Generator generator(const c10::IValue& given, c10::Device device) {
    const bool is_given = given.isGenerator() && given.toGenerator().defined();
    const at::Generator chosen = is_given ? given.toGenerator() : default_generator(device.index());
    TORCH_CHECK(chosen.device().type() == kType, "Expected a 'sim' device type for generator but ",
                "found '", chosen.device(), "'");
    generator_ = chosen;
    return chosen.get<Generator>()->host();
  }

  // A kernel may resize what it writes to, or give it another storage.
  void take_over_resizes() {
    for (auto& [device, host] : storages_) {
      if (host.data() == device.data()) continue;
      device.set_data_ptr_noswap(copy_to_device(host));
      device.set_nbytes(host.nbytes());
    }
    for (auto& [device, host] : tensors_) {
      c10::TensorImpl* impl = device.unsafeGetTensorImpl();
      const c10::Storage storage = storage_on_device(host.storage());
      if (!storage.is_alias_of(device.storage())) impl->set_storage_keep_dtype(storage);
      if (host.sizes() != device.sizes() || host.strides() != device.strides() ||
          host.storage_offset() != device.storage_offset()) {
        impl->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
      }
    }
  }

  c10::IValue to_device(const c10::IValue& value) {
    if (value.isTensorList()) return map_list(value, [&](auto& item) { return to_device(item); });
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const at::Tensor& tensor = value.toTensor();
    TORCH_CHECK_NOT_IMPLEMENTED(tensor.layout() == c10::kStrided && !tensor.is_quantized(),
                                "the simulated device has only dense tensors, unlike ", name_);
    for (const auto& pair : tensors_) {
      if (pair.host.is_same(tensor)) return pair.device;
    }
    return tensor_like(tensor, storage_on_device(tensor.storage()));
  }

  c10::Storage storage_on_device(const c10::Storage& host) {
    for (const auto& pair : storages_) {
      if (pair.host.is_alias_of(host)) return pair.device;
    }
    const c10::Storage device(c10::Storage::use_byte_size_t(), host.nbytes(), copy_to_device(host),
                              device_allocator(), /*resizable=*/true);
    return storages_.emplace_back(device, host).device;
  }

  static c10::DataPtr copy_to_device(const c10::Storage& host) {
    c10::DataPtr pointer = device_allocator()->allocate(host.nbytes());
    if (host.nbytes()) std::memcpy(pointer.get(), host.data(), host.nbytes());
    return pointer;
  }

  const c10::OperatorHandle& op_;
  const char* name_;
  std::optional<c10::Device> device_;
  at::Generator generator_;
  bool has_host_tensor_ = false;
  std::vector<Operand> operands_;
  std::vector<Pair<c10::Storage>> storages_;
  std::vector<Pair<at::Tensor>> tensors_;
};

}  // namespace

Range range_of(const at::Tensor& tensor) {
  if (!tensor.numel()) return {};
  auto* base = static_cast<char*>(const_cast<void*>(tensor.storage().data()));
  TORCH_CHECK(base, "a kernel was given a tensor whose storage has been freed");
  return {base + tensor.storage_offset() * tensor.itemsize(),
          at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize())};
}

Range range_to_write(const at::Tensor& tensor) {
  tensor.storage().mutable_data();
  return range_of(tensor);
}

at::Tensor host_alias(const at::Tensor& tensor) {
  return tensor.is_cpu() ? tensor : tensor_like(tensor, host_storage(tensor.storage()));
}

void call_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  // The CPU's kernel calls other ops, which the program's modes must not see.
  const c10::impl::ExcludeDispatchKeyGuard guard(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  HostCall(op).run(*stack);
}

}  // namespace sim

// Where PyTorch's dispatcher hands its ops to the recorder.
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/library.h>

#include "hooks/recorder/call.h"
#include "hooks/recorder/deferred.h"
#include "hooks/recorder/dispatch.h"
#include "hooks/recorder/op_logger.h"
#include "hooks/recorder/recorder.h"
#include "hooks/recorder/slot.h"

namespace memstow::recorder {
namespace {

// The accelerator that an op names or has a tensor on, or else the CPU.
c10::Device device_of(c10::ArrayRef<c10::IValue> arguments) {
  c10::Device device(c10::kCPU);
  for_each_tensor(arguments, [&](const at::Tensor& tensor, Position) {
    if (device.is_cpu()) device = tensor.device();
  });
  for (const c10::IValue& argument : arguments) {
    if (argument.isDevice() && !argument.toDevice().is_cpu()) device = argument.toDevice();
  }
  if (device.is_cpu() || device.has_index() || device.is_meta()) return device;
  return c10::impl::VirtualGuardImpl(device.type()).getDevice();
}

void dispatch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  // In older versions of torch, subclasses and modes come after the recorder. It sees their ops
  // next.
  if (keys.has(c10::DispatchKey::Python)) return op.redispatchBoxed(keys_after(keys), stack);
  if (InsideGraph* const inside = InsideGraph::current()) return inside->call(op, keys, *stack);
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const c10::Device device = device_of(arguments);
  if (!device.is_cpu() && !device.is_meta()) Recorder::announce(device);
  Recorder* const recorder = Recorder::find(device);
  if (OpLogger* const logger = !recorder && device.is_cpu() ? OpLogger::of_thread() : nullptr) {
    return logger->call(op, keys, *stack);
  }
  if (!recorder || Recorder::Lock::is_taken()) return op.redispatchBoxed(keys_after(keys), stack);
  handle_op(*recorder, op, keys, *stack, arguments);
}

// Setting `tensor.data` is no op, but it asks this one whether it may go ahead.
void check_set_data(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack) {
  Slot::before_set_data(torch::jit::peek(*stack, 0, 2).toTensor());
  // A deferred tensor must hear of this, or the other would get a storage without bytes.
  const bool is_read = is_deferred(*stack->back().toTensor().unsafeGetTensorImpl());
  op.redispatchBoxed(is_read ? keys & c10::after_autograd_keyset : keys_after(keys), stack);
}

}  // namespace

void install_dispatch() {
  for (const auto key : {c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutogradCUDA,
                         c10::DispatchKey::AutogradXPU, c10::DispatchKey::AutogradPrivateUse1}) {
    (new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__))
        ->impl("_has_compatible_shallow_copy_type",
               torch::CppFunction::makeFromBoxedFunction<&check_set_data>());
  }
  (new torch::Library(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__))
      ->fallback(torch::CppFunction::makeFromBoxedFunction<&dispatch>());
  // A view is only geometry, so it need not pay for a boxed call.
  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.getNamespace() == "aten" ? dispatcher.findSchema(name) : std::nullopt;
    if (op && (is_view(op->schema()) || name.name == "aten::_unsafe_view")) {
      aten.impl(c10::toString(name).c_str(), torch::CppFunction::makeFallthrough());
    }
  }
}

}  // namespace memstow::recorder

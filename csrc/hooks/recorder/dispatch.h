#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace memstow::recorder {

class Recorder;

// Registers the recorder with PyTorch's dispatcher. It sees the ops of threads that include kKey.
void install_dispatch();
// Runs an op on the recorder's device. `arguments` are the last of the stack.
void handle_op(Recorder& recorder, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
               torch::jit::Stack& stack, c10::ArrayRef<c10::IValue> arguments);

}  // namespace memstow::recorder

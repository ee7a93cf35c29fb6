#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "timeline.h"

namespace sim {

// The bytes from a tensor's first element to its last.
Range range_of(const at::Tensor& tensor);
// The same, asked for as a kernel that writes does, so that a write barrier sees it.
Range range_to_write(const at::Tensor& tensor);

// A CPU tensor over the same memory.
at::Tensor host_alias(const at::Tensor& tensor);

// Runs the CPU's kernel of an op on the device's memory, and leaves its results on the device.
void call_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace sim

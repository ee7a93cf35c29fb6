#pragma once

#include "hooks/hook_api.h"
#include "manager/device_allocator.h"

namespace memstow {

// Opened on first use, and never destroyed. Throws DeviceFailure.
DeviceAllocator& cuda_allocator(int index);
// Null unless it is open.
DeviceAllocator* open_cuda_device_allocator(int index);
std::vector<int> open_cuda_indices();

// For the GPUs that are yet to be opened, since opening one takes some of its memory.
void set_cuda_defaults(Kind kind, const PoolSettings& settings);
void route_torch_cuda(Kind kind);

const MemstowCudaHookApi& torch_cuda_hook_api();

}  // namespace memstow

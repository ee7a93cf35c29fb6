#pragma once

#include "hooks/hook_api.h"
#include "manager/device_allocator.h"

namespace memstow {

// The allocator of one GPU. It is opened on first use, and never destroyed. Throws DeviceFailure.
DeviceAllocator& cuda_allocator(int index);
// The allocator of a GPU that is already open, or else null.
DeviceAllocator* find_cuda_allocator(int index);
std::vector<int> open_cuda_indices();

// Stores settings for the GPUs that are opened later. It opens none, since that takes GPU memory.
void set_cuda_defaults(Kind kind, const PoolSettings& settings);
// Sends PyTorch's next CUDA allocations to this kind of allocator.
void route_torch_cuda(Kind kind);

const MemstowCudaHookApi& torch_cuda_hook_api();

}  // namespace memstow

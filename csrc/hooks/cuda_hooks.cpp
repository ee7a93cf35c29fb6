#include "hooks/cuda_hooks.h"

#include <sys/prctl.h>

#include <cstdio>
#include <string_view>

#include "device/cuda_device.h"

namespace memstow {
namespace {

constexpr int kMostGpus = CudaDevice::kMostGpus;

std::array<std::atomic<DeviceAllocator*>, kMostGpus> gpu_device_allocators;
std::atomic<int> gpus_end = 0;
std::mutex opening_mutex;
std::array<std::optional<PoolSettings>, 4> default_settings;
std::atomic<Kind> torch_cuda_kind = Kind::kHeap;
thread_local char cuda_error_message[512];

// PyTorch runs a GPU's backward pass on a thread of its own, and names that thread.
bool is_autograd_thread() {
  thread_local const bool is_it = [] {
    char name[16] = {};
    prctl(PR_GET_NAME, name);
    return std::string_view(name).starts_with("pt_autograd");
  }();
  return is_it;
}

MemstowOutcome failed(MemstowOutcome outcome, const char* prefix, const std::exception& error) {
  std::snprintf(cuda_error_message, sizeof cuda_error_message, "%s%s", prefix, error.what());
  return outcome;
}

MemstowOutcome cuda_allocate(std::size_t bytes, int device, void* stream, void** block) {
  try {
    const Caller caller{Source::kTorch, reinterpret_cast<Stream>(stream), is_autograd_thread()};
    *block = cuda_allocator(device).allocate(torch_cuda_kind, bytes, caller);
    return kMemstowDone;
  } catch (const std::bad_alloc& error) {
    return failed(kMemstowOutOfMemory, "", error);
  } catch (const std::exception& error) {
    return failed(kMemstowFailed, "memstow: ", error);
  }
}

void cuda_deallocate(void* block, int device) {
  if (DeviceAllocator* const device_allocator = open_cuda_device_allocator(device))
    device_allocator->deallocate(block);
}

// PyTorch does not say which GPU has the block.
MemstowOutcome cuda_record_stream(void* block, void* stream) {
  try {
    for (int index = 0; index < gpus_end; ++index) {
      DeviceAllocator* const device_allocator = open_cuda_device_allocator(index);
      if (device_allocator) device_allocator->share(block, reinterpret_cast<Stream>(stream), false);
    }
    return kMemstowDone;
  } catch (const std::exception& error) {
    return failed(kMemstowFailed, "memstow: ", error);
  }
}

void cuda_release() {
  for (int index = 0; index < gpus_end; ++index) {
    if (DeviceAllocator* const device_allocator = open_cuda_device_allocator(index))
      device_allocator->release();
  }
}

CudaDevice& gpu_of(int index) {
  return static_cast<CudaDevice&>(open_cuda_device_allocator(index)->device());
}

const char* cuda_last_error() { return cuda_error_message; }

}  // namespace

DeviceAllocator* open_cuda_device_allocator(int index) {
  return index >= 0 && index < kMostGpus
             ? gpu_device_allocators[static_cast<std::size_t>(index)].load()
             : nullptr;
}

std::vector<int> open_cuda_indices() {
  std::vector<int> indices;
  for (int index = 0; index < gpus_end; ++index) {
    if (open_cuda_device_allocator(index)) indices.push_back(index);
  }
  return indices;
}

DeviceAllocator& cuda_allocator(int index) {
  if (DeviceAllocator* const device_allocator = open_cuda_device_allocator(index))
    return *device_allocator;
  // First, so that a forked child never waits for a lock that its parent held.
  cuda::started_driver();
  const std::lock_guard lock(opening_mutex);
  if (DeviceAllocator* const device_allocator = open_cuda_device_allocator(index))
    return *device_allocator;
  auto device = std::make_unique<CudaDevice>(index);
  if (index >= kMostGpus) throw DeviceFailure("memstow serves 128 GPUs at most");
  auto device_allocator = std::make_unique<DeviceAllocator>(*device);
  for (std::size_t kind = 0; kind < default_settings.size(); ++kind) {
    if (default_settings[kind])
      device_allocator->configure(static_cast<Kind>(kind), *default_settings[kind]);
  }
  for (const int other : open_cuda_indices()) {
    device->open_to(other);
    gpu_of(other).open_to(index);
  }
  for (const int other : open_cuda_indices()) {
    device->meet(gpu_of(other));
    gpu_of(other).meet(*device);
  }
  static_cast<void>(device.release());
  gpu_device_allocators[static_cast<std::size_t>(index)] = device_allocator.get();
  gpus_end = std::max(gpus_end.load(), index + 1);
  return *device_allocator.release();
}

void set_cuda_defaults(Kind kind, const PoolSettings& settings) {
  if (cuda::is_forked()) return;
  const std::lock_guard lock(opening_mutex);
  default_settings[static_cast<std::size_t>(kind)] = settings;
}

void route_torch_cuda(Kind kind) { torch_cuda_kind = kind; }

const MemstowCudaHookApi& torch_cuda_hook_api() {
  static const MemstowCudaHookApi api{cuda_allocate, cuda_deallocate, cuda_record_stream,
                                      cuda_release, cuda_last_error};
  return api;
}

}  // namespace memstow

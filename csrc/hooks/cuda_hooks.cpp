#include "hooks/cuda_hooks.h"

#include <sys/prctl.h>

#include <cstdio>
#include <string_view>

#include "device/cuda_device.h"

namespace memstow {
namespace {

constexpr int kMaxGpus = CudaDevice::kMaxGpus;

std::array<std::atomic<DeviceAllocator*>, kMaxGpus> gpu_allocators;
std::atomic<int> gpus_end = 0;
std::mutex opening_mutex;
std::array<std::optional<PoolSettings>, 4> default_settings;
std::atomic<Kind> torch_cuda_kind = Kind::kHeap;
thread_local char cuda_error_message[512];

// Whether this is one of the threads on which PyTorch runs a GPU's backward pass. PyTorch names
// them.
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
  if (DeviceAllocator* const allocator = find_cuda_allocator(device)) allocator->deallocate(block);
}

// PyTorch does not say which GPU has the block, so every open one is told.
MemstowOutcome cuda_record_stream(void* block, void* stream) {
  try {
    for (int index = 0; index < gpus_end; ++index) {
      DeviceAllocator* const allocator = find_cuda_allocator(index);
      if (allocator) allocator->record_stream(block, reinterpret_cast<Stream>(stream), false);
    }
    return kMemstowDone;
  } catch (const std::exception& error) {
    return failed(kMemstowFailed, "memstow: ", error);
  }
}

void cuda_release() {
  for (int index = 0; index < gpus_end; ++index) {
    if (DeviceAllocator* const allocator = find_cuda_allocator(index)) allocator->release();
  }
}

CudaDevice& gpu_of(int index) {
  return static_cast<CudaDevice&>(find_cuda_allocator(index)->device());
}

const char* cuda_last_error() { return cuda_error_message; }

}  // namespace

DeviceAllocator* find_cuda_allocator(int index) {
  return index >= 0 && index < kMaxGpus ? gpu_allocators[static_cast<std::size_t>(index)].load()
                                        : nullptr;
}

std::vector<int> open_cuda_indices() {
  std::vector<int> indices;
  for (int index = 0; index < gpus_end; ++index) {
    if (find_cuda_allocator(index)) indices.push_back(index);
  }
  return indices;
}

DeviceAllocator& cuda_allocator(int index) {
  if (DeviceAllocator* const allocator = find_cuda_allocator(index)) return *allocator;
  // This throws in a forked child, so it comes before a lock that the parent may have held.
  cuda::started_driver();
  const std::lock_guard lock(opening_mutex);
  if (DeviceAllocator* const allocator = find_cuda_allocator(index)) return *allocator;
  auto device = std::make_unique<CudaDevice>(index);
  if (index >= kMaxGpus) throw DeviceFailure("memstow serves 128 GPUs at most");
  auto allocator = std::make_unique<DeviceAllocator>(*device);
  for (std::size_t kind = 0; kind < default_settings.size(); ++kind) {
    if (default_settings[kind])
      allocator->configure(static_cast<Kind>(kind), *default_settings[kind]);
  }
  for (const int other : open_cuda_indices()) {
    device->enable_peer_access(other);
    gpu_of(other).enable_peer_access(index);
  }
  for (const int other : open_cuda_indices()) {
    device->add_peer(gpu_of(other));
    gpu_of(other).add_peer(*device);
  }
  static_cast<void>(device.release());
  gpu_allocators[static_cast<std::size_t>(index)] = allocator.get();
  gpus_end = std::max(gpus_end.load(), index + 1);
  return *allocator.release();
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

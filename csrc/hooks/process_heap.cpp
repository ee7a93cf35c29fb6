#include "hooks/process_heap.h"

#include <cstdio>

#include "device/host_device.h"

namespace memstow {
namespace {

Heap* hooked_heap = nullptr;
thread_local char error_message[512];

void* allocate(std::size_t bytes) {
  try {
    return hooked_heap->allocate(bytes);
  } catch (const std::exception& error) {
    std::snprintf(error_message, sizeof error_message, "%s", error.what());
    return nullptr;
  }
}

bool deallocate(void* block) { return hooked_heap->deallocate(block); }

const char* last_error() { return error_message; }

}  // namespace

Device& host_device() {
  static Device& device = *new HostDevice;
  return device;
}

Heap& host_heap() {
  static Heap& heap = *new Heap(host_device());
  return heap;
}

const MemstowHookApi& host_hook_api() {
  static const MemstowHookApi api = [] {
    hooked_heap = &host_heap();
    return MemstowHookApi{allocate, deallocate, last_error};
  }();
  return api;
}

}  // namespace memstow

#include "hooks/process_heap.h"

#include <cstdio>

#include "device/host_device.h"

namespace memstow {
namespace {

step::Stepper* hooked_stepper = nullptr;
step::History* hooked_history = nullptr;
Meter* hooked_meter = nullptr;
thread_local char error_message[512];

void* allocate(std::size_t bytes) {
  void* block = nullptr;
  try {
    block = hooked_stepper->allocate(bytes);
    if (hooked_meter->is_running()) hooked_meter->count_allocation(block, bytes);
    if (hooked_history->is_running()) hooked_history->count_allocation(block, bytes);
    return block;
  } catch (const std::exception& error) {
    if (block) hooked_stepper->deallocate(block);
    std::snprintf(error_message, sizeof error_message, "%s", error.what());
    return nullptr;
  }
}

bool deallocate(void* block) {
  if (hooked_meter->is_running()) hooked_meter->count_free(block);
  if (hooked_history->is_running()) hooked_history->count_free(block);
  return hooked_stepper->deallocate(block);
}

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

Meter& host_meter() {
  static Meter& meter = *new Meter;
  return meter;
}

step::Stepper& host_stepper() {
  static step::Stepper& stepper = *new step::Stepper(host_heap());
  return stepper;
}

step::History& host_history() {
  static step::History& history = *new step::History(host_heap());
  return history;
}

const MemstowHookApi& host_hook_api() {
  static const MemstowHookApi api = [] {
    hooked_stepper = &host_stepper();
    hooked_history = &host_history();
    hooked_meter = &host_meter();
    return MemstowHookApi{allocate, deallocate, last_error};
  }();
  return api;
}

}  // namespace memstow

// PyTorch's CPU allocator, forwarded to memstow. c10::Allocator is outside PyTorch's stable ABI, so
// this file ships as source and is compiled against the installed torch.

#include <c10/core/CPUAllocator.h>

#include <atomic>
#include <cstdint>
#include <cstring>
#include <string>

#include "hook_api.h"

namespace {

MemstowHookApi core;
std::atomic<MemstowGate> gate;
c10::DeleterFnPtr previous_deleter;
c10::ProfiledCPUMemoryReporter* profiler;

// Whether PyTorch wants memory events. Its reporter checks this too, but calling it costs more.
bool is_profiling() {
  return FLAGS_caffe2_report_cpu_memory_usage || c10::memoryProfilingEnabled();
}

void delete_block(void* data) {
  if (!data) return;
  // Report before freeing, or another thread could report the same address as allocated first.
  if (is_profiling()) profiler->Delete(data);
  // oneDNN frees through the current allocator, even a block that an earlier allocator made.
  if (!core.deallocate(data)) previous_deleter(data);
}

[[noreturn]] void throw_out_of_memory(size_t bytes) {
  profiler->OutOfMemory(bytes);
  // Batch-size finders, such as accelerate's and Lightning's, look for PyTorch's own words.
  C10_THROW_ERROR(OutOfMemoryError,
                  std::string(core.last_error()) + " DefaultCPUAllocator: can't allocate memory.");
}

struct HeapAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = nullptr;
    if (bytes > 0) {
      const MemstowGate through = gate.load(std::memory_order_acquire);
      data = through ? through(bytes, core.allocate) : core.allocate(bytes);
      if (!data) throw_out_of_memory(bytes);
      if (is_profiling()) profiler->New(data, bytes);
    }
    return {data, data, &delete_block, c10::Device(c10::DeviceType::CPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &delete_block; }

  void copy_data(void* destination, const void* source, size_t bytes) const override {
    default_copy_data(destination, source, bytes);
  }
};

}  // namespace

// Makes memstow PyTorch's CPU allocator. Returns null on success, or the reason for failure. It
// cannot be undone, because storages point at their allocator for as long as they live.
extern "C" __attribute__((visibility("default"))) const char* memstow_install(
    const MemstowHookApi* api) {
  static HeapAllocator* const allocator = new HeapAllocator;
  c10::Allocator* previous = c10::GetCPUAllocator();
  if (previous == allocator) return nullptr;
  if (!previous->raw_deleter()) return "the current CPU allocator cannot free by address";
  core = *api;
  previous_deleter = previous->raw_deleter();
  profiler = &c10::profiledCPUMemoryReporter();
  // The top priority, so that nothing can replace it and then be handed our pointers.
  c10::SetCPUAllocator(allocator, UINT8_MAX);
  return c10::GetCPUAllocator() == allocator ? nullptr : "PyTorch kept its current CPU allocator";
}

extern "C" __attribute__((visibility("default"))) void memstow_set_gate(MemstowGate function) {
  gate = function;
}

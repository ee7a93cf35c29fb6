#pragma once

#include <stddef.h>

// What a framework's hook needs from the core. A hook is compiled apart from the core, perhaps with
// another C++ ABI, so only C crosses this line and nothing throws.
extern "C" {
struct MemstowHookApi {
  // Null for zero bytes, and on failure.
  void* (*allocate)(size_t bytes);
  // False for a pointer that memstow did not make.
  bool (*deallocate)(void* block);
  // Why this thread's last allocation failed.
  const char* (*last_error)();
};

// Stands before the allocator of PyTorch's CPU tensors, so that it can make room first.
using MemstowGate = void* (*)(size_t bytes, void* (*allocate)(size_t bytes));

enum MemstowOutcome { kMemstowDone, kMemstowOutOfMemory, kMemstowFailed };

struct MemstowCudaHookApi {
  MemstowOutcome (*allocate)(size_t bytes, int device, void* stream, void** block);
  void (*deallocate)(void* block, int device);
  MemstowOutcome (*record_stream)(void* block, void* stream);
  void (*release)();
  const char* (*last_error)();
};
}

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

// Bytes that an op is about to read or write.
struct MemstowSpan {
  const void* data;
  size_t bytes;
  bool is_written;
};

struct MemstowNeed {
  size_t missing_bytes;
  // Whether fetch() has anything to do, and whether some operand is one to adopt.
  bool must_fetch, has_unknown;
};

struct MemstowOffer {
  bool is_on;
  size_t limit_bytes;
  // How far below the limit it starts to offload, and what a byte costs then.
  size_t reserve_bytes;
  double seconds_per_byte;
};

// What the recorder needs from main memory's pager. offload/pager.h explains each call.
struct MemstowPagerApi {
  size_t least_block_bytes;
  MemstowOffer (*offer)();
  bool (*make_room)(size_t bytes);
  MemstowNeed (*begin_op)(const MemstowSpan* operands, size_t count);
  bool (*fetch)(const MemstowSpan* operands, size_t count);
  void (*end_op)();
  size_t (*offloaded_bytes)(const void* data, size_t bytes);
  bool (*adopt)(void* block, size_t bytes, bool is_mapped);
  void (*forget)(void* block);
};

enum MemstowOutcome { kMemstowDone, kMemstowOutOfMemory, kMemstowFailed };

struct MemstowCudaHookApi {
  MemstowOutcome (*allocate)(size_t bytes, int device, void* stream, void** block);
  void (*deallocate)(void* block, int device);
  MemstowOutcome (*record_stream)(void* block, void* stream);
  void (*release)();
  const char* (*last_error)();
};
}

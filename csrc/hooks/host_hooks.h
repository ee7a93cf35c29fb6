#pragma once

#include "hooks/hook_api.h"
#include "offload/pager.h"

namespace memstow {

// The allocator of main memory. It is made on first use and never destroyed, because tensors are
// freed during and after interpreter exit.
DeviceAllocator& host_allocator();

// The pager of the frameworks' blocks in main memory. It is never destroyed either.
offload::Pager& host_pager();
const MemstowPagerApi& pager_api();

// Sends a framework's next allocations to this kind. Its earlier blocks stay where they are.
void route(Source framework, Kind kind);

const MemstowHookApi& torch_hook_api();

// NumPy's PyDataMem_Handler, version 1 (NEP 49).
struct NumpyHandler {
  char name[127];
  std::uint8_t version;
  void* context;
  void* (*malloc)(void* context, std::size_t bytes);
  void* (*calloc)(void* context, std::size_t count, std::size_t item_bytes);
  void* (*realloc)(void* context, void* block, std::size_t bytes);
  void (*free)(void* context, void* block, std::size_t bytes);
};
NumpyHandler& numpy_handler();

// Returns and clears the message of this thread's last failed allocation. Empty if there is none.
std::string take_last_error();

}  // namespace memstow

#pragma once

#include "alloc/heap.h"
#include "hooks/hook_api.h"

namespace memstow {

// Made on first use and never destroyed: tensors are freed during and after interpreter exit.
Device& host_device();
Heap& host_heap();

const MemstowHookApi& host_hook_api();

}  // namespace memstow

#pragma once

#include "alloc/heap.h"
#include "hooks/hook_api.h"
#include "hooks/meter.h"

namespace memstow {

// Made on first use and never destroyed: tensors are freed during and after interpreter exit.
Device& host_device();
Heap& host_heap();
Meter& host_meter();

const MemstowHookApi& host_hook_api();

}  // namespace memstow

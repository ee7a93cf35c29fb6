#pragma once

#include "alloc/heap.h"
#include "hooks/hook_api.h"
#include "hooks/meter.h"
#include "step/history.h"
#include "step/stepper.h"

namespace memstow {

// Made on first use and never destroyed: tensors are freed during and after interpreter exit.
Device& host_device();
Heap& host_heap();
Meter& host_meter();
step::Stepper& host_stepper();
step::History& host_history();

const MemstowHookApi& host_hook_api();

}  // namespace memstow

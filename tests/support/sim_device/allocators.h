#pragma once

#include <c10/core/Allocator.h>

namespace sim {

c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();

}  // namespace sim

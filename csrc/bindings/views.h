#pragma once

#include "manager/workspace.h"

namespace memstow {

// Python's reference to a block, which the block's views share. Freeing it invalidates every view,
// but an export holds its own reference and keeps the memory alive. The GIL guards it.
struct Claim {
  Memory memory;
  std::size_t bytes;
  DeviceAllocator* allocator;
  Stream stream;
  bool is_freed = false;
};

}  // namespace memstow

#pragma once

#include "manager/workspace.h"

namespace memstow {

// Python's hold on a block, which the block's views share. Freeing it ends them all, but each
// export has a hold of its own. The GIL guards it.
struct Claim {
  Memory memory;
  std::size_t bytes;
  DeviceAllocator* device_allocator;
  Stream stream;
  bool is_freed = false;
};

}  // namespace memstow

#pragma once

#include "device/device.h"
#include "device/host_memory.h"

namespace memstow {

// Main memory on Linux.
class HostDevice : public Device {
 public:
  std::unique_ptr<AddressRange> reserve(std::size_t bytes) override;
  MemoryInfo memory_info() const override { return memory_.read(); }
  std::size_t capacity_bytes() const override;

 private:
  HostMemory memory_;
};

}  // namespace memstow

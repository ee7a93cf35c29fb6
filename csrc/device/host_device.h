#pragma once

#include <atomic>
#include <chrono>

#include "device/device.h"
#include "device/host_memory.h"

namespace memstow {

// The Device for main memory on Linux.
class HostDevice : public Device {
 public:
  bool is_host() const override { return true; }
  std::unique_ptr<AddressRange> reserve(std::size_t bytes) override;
  void* allocate(std::size_t bytes, std::size_t alignment, bool huge) noexcept override;
  void deallocate(void* block, std::size_t bytes) noexcept override;
  void* remap(void* block, std::size_t bytes, std::size_t new_bytes) noexcept override;
  std::size_t untouched_bytes(void* block, std::size_t bytes) const noexcept override;
  bool starts_as_zeros(std::size_t bytes) const override { return is_mapped(bytes); }
  void zero(void* data, std::size_t bytes) noexcept override;
  MemoryInfo memory_info() const override { return memory_.read(); }
  MemoryInfo recent_memory_info() const override;
  std::size_t capacity_bytes() const override;
  const char* explain_refusal() const override {
    return "The system refused the memory. Use a smaller batch, and check `ulimit -v`.";
  }

 private:
  // Whether a block of this size comes from mmap. Smaller ones come from malloc, which would keep
  // large ones after they are freed.
  static bool is_mapped(std::size_t bytes) { return bytes >= kPageBytes; }

  HostMemory memory_;
  mutable std::atomic<std::chrono::steady_clock::time_point> stale_at_;
  mutable std::atomic<std::size_t> recent_free_bytes_ = 0, recent_total_bytes_ = 0;
};

}  // namespace memstow

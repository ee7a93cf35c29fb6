#pragma once

#include <atomic>
#include <string>

#include "device/device.h"

namespace memstow {

// A device that counts bytes and stores no data. Its addresses are unique, and never valid in this
// process.
class SimulatedDevice final : public Device {
 public:
  static constexpr std::size_t kMaxBytes = std::size_t{1} << 60;

  // What the same requests would cost on a GPU.
  struct GpuCost {
    std::uint64_t waits = 0;
    std::uint64_t driver_calls = 0;
  };

  // With `moving_waits`, a heap avoids moving pages as it does on a GPU.
  explicit SimulatedDevice(std::size_t capacity_bytes, bool moving_waits = false);

  // Tells it that a block was freed. A GPU must be waited for before it next gives up memory.
  void note_free() { has_freed_ = true; }
  GpuCost gpu_cost() const { return {waits_, driver_calls_}; }
  bool moving_waits() const override { return moving_waits_; }

  std::unique_ptr<AddressRange> reserve(std::size_t bytes) override;
  void* allocate(std::size_t bytes, std::size_t alignment, bool huge) noexcept override;
  void deallocate(void*, std::size_t bytes) noexcept override;
  MemoryInfo memory_info() const override {
    return {capacity_bytes_ - used_bytes_, capacity_bytes_};
  }
  std::size_t capacity_bytes() const override { return capacity_bytes_; }
  const char* explain_refusal() const override { return refusal_.c_str(); }

 private:
  class Range;

  void count_giving_up(std::size_t driver_calls) noexcept;
  bool take_memory(std::size_t bytes) noexcept;
  // Returns addresses that were never used before, or 0 once they have run out.
  std::uintptr_t take_addresses(std::size_t bytes, std::size_t alignment) noexcept;

  const std::size_t capacity_bytes_;
  const std::string refusal_;
  const bool moving_waits_;
  std::atomic<bool> has_freed_ = false;
  std::atomic<std::uint64_t> waits_ = 0, driver_calls_ = 0;
  std::atomic<std::size_t> used_bytes_ = 0;
  std::atomic<std::uintptr_t> next_address_ = kMaxBytes;
};

}  // namespace memstow

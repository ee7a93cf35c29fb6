#pragma once

#include "device/cuda_device.h"

namespace memstow {

// Makes a device's context current for the guard's lifetime. Converts to false if that failed, as
// it does in a forked child.
class CudaDevice::ContextGuard {
 public:
  explicit ContextGuard(const CudaDevice& device) noexcept
      : device_(device), is_entered_(!cuda::is_forked() && device.retry_once([&] {
          return device.driver_.push_context(device.context_);
        })) {}
  ContextGuard(const ContextGuard&) = delete;
  ~ContextGuard() {
    cuda::Context popped = nullptr;
    if (is_entered_) device_.retry_once([&] { return device_.driver_.pop_context(&popped); });
  }

  explicit operator bool() const { return is_entered_; }

 private:
  const CudaDevice& device_;
  const bool is_entered_;
};

}  // namespace memstow

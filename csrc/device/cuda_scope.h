#pragma once

#include "device/cuda_device.h"

namespace memstow {

// Makes a device's context current while it lives. False if that failed, as in a forked child.
class CudaDevice::Scope {
 public:
  explicit Scope(const CudaDevice& device) noexcept
      : device_(device),
        is_entered_(!cuda::is_forked() &&
                    device.insist([&] { return device.driver_.push_context(device.context_); })) {}
  Scope(const Scope&) = delete;
  ~Scope() {
    cuda::Context popped = nullptr;
    if (is_entered_) device_.insist([&] { return device_.driver_.pop_context(&popped); });
  }

  explicit operator bool() const { return is_entered_; }

 private:
  const CudaDevice& device_;
  const bool is_entered_;
};

}  // namespace memstow

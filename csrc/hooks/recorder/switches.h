#pragma once

#include <c10/core/Device.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <array>

namespace memstow::recorder {

// The settings that a kernel may read, as they were when this object was made.
class Switches {
 public:
  explicit Switches(c10::Device device);

  // Puts the settings in force for its lifetime. It touches only those that differ.
  class Guard {
   public:
    explicit Guard(const Switches& wanted);
    Guard(const Guard&) = delete;
    ~Guard();

   private:
    const Switches& wanted_;
    const std::array<std::int32_t, 14> earlier_;
    const c10::impl::ForceDispatchKeyGuard keys_;
  };

 private:
  c10::Device device_;
  std::array<std::int32_t, 14> values_{};
  c10::impl::LocalDispatchKeySet keys_;
};

}  // namespace memstow::recorder

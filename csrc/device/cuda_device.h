#pragma once

#include <atomic>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "device/cuda_driver.h"
#include "device/device.h"

namespace memstow {

// One GPU, through its primary context. Every call leaves the thread's own context as it was.
// Memory is unmapped, moved or freed only once the GPU has finished all that may touch it.
class CudaDevice final : public Device, private Streams {
 public:
  static constexpr int kMostGpus = 128;

  // Throws DeviceFailure.
  explicit CudaDevice(int index);
  // The GPU of the calling thread's context, or else the first.
  static int current_index();

  // Lets another GPU reach the heap's pages, if it can. Enabling peer access, as PyTorch does
  // before a copy between GPUs, covers plain allocations alone. Throws DeviceFailure.
  void open_to(int peer);
  // Lets this GPU's blocks wait for the streams of another, which must never be destroyed.
  void meet(CudaDevice& other) noexcept;

  // As PyTorch's, since cuBLAS and cuDNN pick their kernels by it.
  std::size_t alignment() const override { return 512; }
  Streams* streams() override { return this; }
  std::unique_ptr<AddressRange> reserve(std::size_t bytes) override;
  void* allocate(std::size_t bytes, std::size_t alignment, bool huge) noexcept override;
  void deallocate(void* block, std::size_t bytes) noexcept override;
  MemoryInfo memory_info() const override;
  std::size_t capacity_bytes() const override { return capacity_bytes_; }
  const char* explain_refusal() const override;

 private:
  class Range;
  class Scope;
  struct OwnedEvent {
    CudaDevice* owner;
    void* handle;
  };

  Event record(Stream stream) noexcept override;
  void recycle(Event event) noexcept override;
  bool is_own(Event event) const noexcept override;
  bool has_passed(Event event) noexcept override;
  bool wait(Stream stream, Event event) noexcept override;
  void require_usable(Stream stream) override;
  std::uint64_t count_free() noexcept override { return ++frees_; }
  std::uint64_t settled_frees() const noexcept override { return settled_frees_; }
  bool settle() noexcept override;

  // Notes a failure, for explain_refusal().
  bool succeeded(cuda::Result result) const noexcept;
  // For what must not be left undone: a second try gets past a passing fault.
  template <typename Call>
  bool insist(Call call) const noexcept {
    return succeeded(call()) || succeeded(call());
  }
  CudaDevice* owner_of(Stream stream) noexcept;
  void free_what_was_put_off() noexcept;
  bool is_capturing(Stream stream) const noexcept;

  const cuda::Driver& driver_;
  const int index_;
  cuda::Context context_ = nullptr;
  std::size_t capacity_bytes_ = 0;
  bool has_virtual_memory_ = false;
  std::atomic<std::uint64_t> frees_ = 0, settled_frees_ = 0;

  // Neither is taken in a forked child.
  std::recursive_mutex pages_mutex_;
  std::vector<cuda::Access> access_;
  std::vector<Range*> ranges_;
  std::mutex mutex_;
  std::vector<OwnedEvent*> spare_events_;
  std::vector<CudaDevice*> others_;
  // Freed while the GPU could not be waited for, each with the number of frees by then.
  std::vector<std::pair<cuda::Address, std::uint64_t>> put_off_;
  std::unordered_map<void*, cuda::Address> padded_;  // blocks that start above their allocation
};

}  // namespace memstow

#pragma once

#include <atomic>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "device/cuda_driver.h"
#include "device/device.h"

namespace memstow {

// The memory and streams of one GPU, used through its primary context. Every call restores the
// thread's current context. Memory is unmapped, moved or freed only after the GPU has finished all
// work that may touch it.
class CudaDevice final : public Device, private Streams {
 public:
  static constexpr int kMaxGpus = 128;

  // Throws DeviceFailure.
  explicit CudaDevice(int index);
  // The GPU of the calling thread's context, or else the first.
  static int current_index();

  // Lets another GPU access the heap's pages, if the hardware allows. CUDA's own peer access, which
  // PyTorch enables before a copy between GPUs, does not cover mapped pages. Throws DeviceFailure.
  void enable_peer_access(int peer);
  // Registers another GPU, so that blocks of this one can wait for its streams. `other` must never
  // be destroyed.
  void add_peer(CudaDevice& other) noexcept;

  // The same alignment as PyTorch's allocator, since cuBLAS and cuDNN choose kernels by alignment.
  std::size_t alignment() const override { return 512; }
  Streams* streams() override { return this; }
  bool moving_waits() const override { return true; }
  std::unique_ptr<AddressRange> reserve(std::size_t bytes) override;
  void* allocate(std::size_t bytes, std::size_t alignment, bool huge) noexcept override;
  void deallocate(void* block, std::size_t bytes) noexcept override;
  MemoryInfo memory_info() const override;
  std::size_t capacity_bytes() const override { return capacity_bytes_; }
  const char* explain_refusal() const override;

 private:
  class Range;
  class ContextGuard;
  struct OwnedEvent {
    CudaDevice* owner;
    void* handle;
  };

  Event record(Stream stream) noexcept override;
  void recycle(Event event) noexcept override;
  bool is_own(Event event) const noexcept override;
  bool is_complete(Event event) noexcept override;
  bool wait(Stream stream, Event event) noexcept override;
  void require_usable(Stream stream) override;
  std::uint64_t count_free() noexcept override { return ++frees_; }
  std::uint64_t synchronized_frees() const noexcept override { return synchronized_frees_; }
  bool synchronize_if_needed() noexcept override;

  // Whether a driver call succeeded. A failure is remembered for explain_refusal().
  bool succeeded(cuda::Result result) const noexcept;
  // Makes a driver call, and repeats it once if it fails. For calls that must survive a transient
  // error.
  template <typename Call>
  bool retry_once(Call call) const noexcept {
    return succeeded(call()) || succeeded(call());
  }
  CudaDevice* owner_of(Stream stream) noexcept;
  bool create_page(cuda::Handle& handle) noexcept;
  void free_deferred() noexcept;
  bool is_capturing(Stream stream) const noexcept;

  const cuda::Driver& driver_;
  const int index_;
  cuda::Context context_ = nullptr;
  std::size_t capacity_bytes_ = 0;
  bool has_virtual_memory_ = false;
  bool is_integrated_ = false;  // its memory is the machine's main memory
  // Whether to ask for pages that a network card can reach. Guarded by pages_mutex_.
  bool wants_rdma_ = false;
  std::atomic<std::uint64_t> frees_ = 0, synchronized_frees_ = 0;

  // Neither mutex is ever locked in a forked child.
  std::recursive_mutex pages_mutex_;
  std::vector<cuda::Access> access_;
  std::vector<Range*> ranges_;
  std::mutex mutex_;
  std::vector<OwnedEvent*> spare_events_;
  std::vector<CudaDevice*> peers_;
  // Blocks that were freed when synchronizing failed, each with the count of frees at that time.
  std::vector<std::pair<cuda::Address, std::uint64_t>> deferred_frees_;
  std::unordered_map<void*, cuda::Address> padded_;  // blocks that start above their allocation
};

}  // namespace memstow

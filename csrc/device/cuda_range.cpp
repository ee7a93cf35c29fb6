// The part of CudaDevice that gives the heap its addresses and pages.

#include <utility>

#include "device/cuda_context_guard.h"
#include "util/sparse_table.h"

namespace memstow {

// An AddressRange built on CUDA's virtual memory API. Each page is a separate driver allocation,
// since the driver unmaps only whole allocations.
class CudaDevice::Range final : public AddressRange {
 public:
  Range(CudaDevice& device, std::size_t page_count)
      : device_(device), driver_(device.driver_), page_count_(page_count), pages_(page_count) {
    const std::lock_guard lock(device_.pages_mutex_);
    device_.ranges_.push_back(this);
  }

  ~Range() override {
    const ContextGuard guard(device_);
    if (cuda::is_forked()) return;
    const std::lock_guard lock(device_.pages_mutex_);
    std::erase(device_.ranges_, this);
    if (!guard || base_ == 0) return;
    pages_.for_each_chunk([&](std::size_t first, std::size_t end) { unmap({first, end}); });
    device_.retry_once([&] { return driver_.unreserve(base_, page_count_ * kPageBytes); });
  }

  bool claim_addresses() {
    const ContextGuard guard(device_);
    return guard && device_.retry_once([&] {
      return driver_.reserve(&base_, page_count_ * kPageBytes, kPageBytes, 0, 0);
    });
  }

  // A range that has no addresses reports a base at which no real pointer can lie.
  std::uintptr_t base() const override { return base_ ? base_ : std::uintptr_t{1} << 62; }
  std::size_t page_count() const override { return page_count_; }

  bool map(Run pages, bool) noexcept override {
    // Fail early if the memory is not there, since finding out page by page could take seconds.
    // An integrated GPU may get more than is said to be free.
    if (pages.size() > 1) {
      const MemoryInfo info = device_.memory_info();
      if (pages.size() * kPageBytes > (device_.is_integrated_ ? info.total_bytes : info.free_bytes))
        return false;
    }
    return fill(pages, [&](std::size_t, Page& page) {
      return page.is_created = device_.create_page(page.handle);
    });
  }

  void unmap(Run pages) noexcept override {
    const ContextGuard guard(device_);
    if (guard && device_.synchronize_if_needed()) return discard(pages);
    defer_unmap(pages);
  }

  void finish_unmapping() noexcept override {
    if (!std::exchange(has_deferred_unmaps_, false)) return;
    pages_.for_each_chunk([&](std::size_t first, std::size_t end) {
      for_each_run(
          {first, end}, [&](std::size_t i) { return pages_[i].is_unmap_deferred; },
          [&](Run run) { unmap(run); });
    });
  }

  bool move(Run from, std::size_t to) noexcept override {
    const ContextGuard guard(device_);
    if (!guard || !device_.synchronize_if_needed()) return defer_unmap(from), false;
    const bool moved = fill({to, to + from.size()}, [&](std::size_t index, Page& page) {
      if (!detach(from.first + index - to)) return false;
      page = std::exchange(pages_[from.first + index - to], {});
      return page.is_created;
    });
    discard(from);
    return moved;
  }

  // Applies the device's current list of peers to every mapped page.
  bool renew_access() noexcept {
    bool is_done = true;
    pages_.for_each_chunk([&](std::size_t first, std::size_t end) {
      for_each_run(
          {first, end}, [&](std::size_t i) { return pages_[i].is_mapped; },
          [&](Run run) { is_done &= grant_access(run); });
    });
    return is_done;
  }

 private:
  struct Page {
    cuda::Handle handle;
    bool is_created, is_mapped;
    bool is_unmap_deferred;  // the heap unmapped it when synchronizing failed
  };

  cuda::Address address(std::size_t page) const { return base_ + page * kPageBytes; }

  // Maps each of `pages` to the memory that `supply` gives it, or on failure none of them. A page
  // that an earlier error left mapped is reused as it is.
  template <typename Supply>
  bool fill(Run pages, Supply supply) noexcept {
    const ContextGuard guard(device_);
    if (!guard || base_ == 0) return false;
    const std::lock_guard lock(device_.pages_mutex_);
    try {
      pages_.prepare(pages.first, pages.end);
    } catch (const std::bad_alloc&) {
      return false;
    }
    bool is_whole = true;
    for (std::size_t i = pages.first; is_whole && i < pages.end; ++i) {
      Page& page = pages_[i];
      page.is_unmap_deferred = false;
      if (page.is_mapped) continue;
      is_whole = page.is_mapped =
          (page.is_created || supply(i, page)) &&
          device_.succeeded(driver_.map(address(i), kPageBytes, 0, page.handle, 0));
    }
    is_whole = is_whole && grant_access(pages);
    if (!is_whole) unmap(pages);
    return is_whole;
  }

  void defer_unmap(Run pages) noexcept {
    has_deferred_unmaps_ = true;
    for (std::size_t i = pages.first; i < pages.end; ++i) pages_[i].is_unmap_deferred = true;
  }

  bool grant_access(Run pages) noexcept {
    const std::vector<cuda::Access>& access = device_.access_;
    return device_.succeeded(driver_.set_access(address(pages.first), pages.size() * kPageBytes,
                                                access.data(), access.size()));
  }

  // Unmaps a page but keeps its memory. Returns whether it is now unmapped.
  bool detach(std::size_t index) noexcept {
    Page& page = pages_[index];
    if (page.is_mapped) {
      page.is_mapped =
          !device_.retry_once([&] { return driver_.unmap(address(index), kPageBytes); });
    }
    return !page.is_mapped;
  }

  // Unmaps pages and frees their memory. The caller must have synchronized the device.
  void discard(Run pages) noexcept {
    const std::lock_guard lock(device_.pages_mutex_);
    for (std::size_t i = pages.first; i < pages.end; ++i) {
      Page& page = pages_[i];
      page.is_unmap_deferred = false;
      if (detach(i) && page.is_created) {
        page.is_created = !device_.retry_once([&] { return driver_.release(page.handle); });
      }
    }
  }

  CudaDevice& device_;
  const cuda::Driver& driver_;
  const std::size_t page_count_;
  SparseTable<Page, 1024> pages_;
  cuda::Address base_ = 0;
  bool has_deferred_unmaps_ = false;
};

// Asks for GPUDirect RDMA as PyTorch does, since NCCL is slower without it. WSL2 claims to have it
// and then refuses.
bool CudaDevice::create_page(cuda::Handle& handle) noexcept {
  cuda::AllocationProperties properties{.location = {.id = index_}, .is_rdma_capable = wants_rdma_};
  const cuda::Result result = driver_.create(&handle, kPageBytes, &properties, 0);
  if (result == cuda::kSuccess || result == cuda::kOutOfMemory || !wants_rdma_)
    return succeeded(result);
  properties.is_rdma_capable = 0;
  wants_rdma_ = !succeeded(driver_.create(&handle, kPageBytes, &properties, 0));
  return !wants_rdma_;
}

void CudaDevice::enable_peer_access(int peer) {
  const ContextGuard guard(*this);
  const std::lock_guard lock(pages_mutex_);
  int is_able = 0;
  bool is_done =
      guard && retry_once([&] { return driver_.can_access_peer(&is_able, peer, index_); });
  if (is_done && is_able) {
    std::erase_if(access_, [&](const cuda::Access& each) { return each.location.id == peer; });
    access_.push_back({.location = {.id = peer}});
    is_done = std::ranges::all_of(ranges_, &Range::renew_access);
  }
  if (is_done) return;
  throw DeviceFailure("cannot open cuda:" + std::to_string(index_) +
                      " to cuda:" + std::to_string(peer));
}

std::unique_ptr<AddressRange> CudaDevice::reserve(std::size_t bytes) {
  // The pools work without virtual memory. So the heap gets a range with no addresses, and fails
  // only if it is used.
  if (!has_virtual_memory_) return std::make_unique<Range>(*this, bytes / kPageBytes);
  for (; bytes >= capacity_bytes_; bytes /= 2) {
    auto range = std::make_unique<Range>(*this, bytes / kPageBytes);
    if (range->claim_addresses()) return range;
  }
  throw DeviceFailure("found no free addresses for cuda:" + std::to_string(index_) +
                      "; check `ulimit -v`");
}

}  // namespace memstow

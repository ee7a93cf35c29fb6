// The part of CudaDevice that gives the heap its addresses and pages.

#include <utility>

#include "device/cuda_scope.h"
#include "util/sparse_table.h"

namespace memstow {

// Each page is an allocation of its own, since the driver unmaps only whole ones.
class CudaDevice::Range final : public AddressRange {
 public:
  Range(CudaDevice& device, std::size_t page_count)
      : device_(device), driver_(device.driver_), page_count_(page_count), pages_(page_count) {
    const std::lock_guard lock(device_.pages_mutex_);
    device_.ranges_.push_back(this);
  }

  ~Range() override {
    const Scope scope(device_);
    if (cuda::is_forked()) return;
    const std::lock_guard lock(device_.pages_mutex_);
    std::erase(device_.ranges_, this);
    if (!scope || base_ == 0) return;
    pages_.for_each_chunk([&](std::size_t first, std::size_t end) { unmap({first, end}); });
    device_.insist([&] { return driver_.unreserve(base_, page_count_ * kPageBytes); });
  }

  bool claim_addresses() {
    const Scope scope(device_);
    return scope && device_.insist([&] {
      return driver_.reserve(&base_, page_count_ * kPageBytes, kPageBytes, 0, 0);
    });
  }

  // With no addresses, it lies where no GPU has any.
  std::uintptr_t base() const override { return base_ ? base_ : std::uintptr_t{1} << 62; }
  std::size_t page_count() const override { return page_count_; }

  bool map(Run pages, bool) noexcept override {
    // Finding that out page by page could take seconds.
    if (pages.size() > 1 && pages.size() * kPageBytes > device_.memory_info().free_bytes) {
      return false;
    }
    const cuda::AllocationProperties properties{.location = {.id = device_.index_}};
    return fill(pages, [&](std::size_t, Page& page) {
      return page.is_created =
                 device_.succeeded(driver_.create(&page.handle, kPageBytes, &properties, 0));
    });
  }

  void unmap(Run pages) noexcept override {
    const Scope scope(device_);
    if (scope && device_.settle()) return discard(pages);
    abandon(pages);
  }

  void tidy() noexcept override {
    if (!std::exchange(has_abandoned_, false)) return;
    pages_.for_each_chunk([&](std::size_t first, std::size_t end) {
      for_each_run(
          {first, end}, [&](std::size_t i) { return pages_[i].is_abandoned; },
          [&](Run run) { unmap(run); });
    });
  }

  bool move(Run from, std::size_t to) noexcept override {
    const Scope scope(device_);
    if (!scope || !device_.settle()) return abandon(from), false;
    const bool moved = fill({to, to + from.size()}, [&](std::size_t index, Page& page) {
      if (!detach(from.first + index - to)) return false;
      page = std::exchange(pages_[from.first + index - to], {});
      return page.is_created;
    });
    discard(from);
    return moved;
  }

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
    bool is_abandoned;  // the heap gave it up while the GPU could not be waited for
  };

  cuda::Address address(std::size_t page) const { return base_ + page * kPageBytes; }

  // `supply` gives a page its memory. One that an earlier fault left mapped is kept as it is.
  template <typename Supply>
  bool fill(Run pages, Supply supply) noexcept {
    const Scope scope(device_);
    if (!scope || base_ == 0) return false;
    const std::lock_guard lock(device_.pages_mutex_);
    try {
      pages_.prepare(pages.first, pages.end);
    } catch (const std::bad_alloc&) {
      return false;
    }
    bool is_whole = true;
    for (std::size_t i = pages.first; is_whole && i < pages.end; ++i) {
      Page& page = pages_[i];
      page.is_abandoned = false;
      if (page.is_mapped) continue;
      is_whole = page.is_mapped =
          (page.is_created || supply(i, page)) &&
          device_.succeeded(driver_.map(address(i), kPageBytes, 0, page.handle, 0));
    }
    is_whole = is_whole && grant_access(pages);
    if (!is_whole) unmap(pages);
    return is_whole;
  }

  void abandon(Run pages) noexcept {
    has_abandoned_ = true;
    for (std::size_t i = pages.first; i < pages.end; ++i) pages_[i].is_abandoned = true;
  }

  bool grant_access(Run pages) noexcept {
    const std::vector<cuda::Access>& access = device_.access_;
    return device_.succeeded(driver_.set_access(address(pages.first), pages.size() * kPageBytes,
                                                access.data(), access.size()));
  }

  bool detach(std::size_t index) noexcept {
    Page& page = pages_[index];
    if (page.is_mapped) {
      page.is_mapped = !device_.insist([&] { return driver_.unmap(address(index), kPageBytes); });
    }
    return !page.is_mapped;
  }

  // The device must have settled.
  void discard(Run pages) noexcept {
    const std::lock_guard lock(device_.pages_mutex_);
    for (std::size_t i = pages.first; i < pages.end; ++i) {
      Page& page = pages_[i];
      page.is_abandoned = false;
      if (detach(i) && page.is_created) {
        page.is_created = !device_.insist([&] { return driver_.release(page.handle); });
      }
    }
  }

  CudaDevice& device_;
  const cuda::Driver& driver_;
  const std::size_t page_count_;
  SparseTable<Page, 1024> pages_;
  cuda::Address base_ = 0;
  bool has_abandoned_ = false;
};

void CudaDevice::open_to(int peer) {
  const Scope scope(*this);
  const std::lock_guard lock(pages_mutex_);
  int is_able = 0;
  bool is_done = scope && insist([&] { return driver_.can_access_peer(&is_able, peer, index_); });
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
  // The pools work without, so a heap that has no addresses fails only when it is used.
  if (!has_virtual_memory_) return std::make_unique<Range>(*this, bytes / kPageBytes);
  for (; bytes >= capacity_bytes_; bytes /= 2) {
    auto range = std::make_unique<Range>(*this, bytes / kPageBytes);
    if (range->claim_addresses()) return range;
  }
  throw DeviceFailure("found no free addresses for cuda:" + std::to_string(index_) +
                      "; check `ulimit -v`");
}

}  // namespace memstow

#pragma once

#include "device/device.h"
#include "util/sparse_table.h"

namespace memstow {

// Addresses in main memory, claimed from the kernel page by page as they are needed.
//
// The page after a backed one is kept readable, because vectorised kernels may read a little past
// a tensor's end, which malloc happens to tolerate.
class HostRange final : public AddressRange {
 public:
  HostRange(std::uintptr_t base, std::size_t page_count);
  ~HostRange() override;

  // Maps a marker just below the range, so that a search for free addresses finds this place taken.
  bool stake();
  // The most kernel mappings that moves may cause. The default is a quarter of vm.max_map_count.
  void set_mapping_budget(std::size_t mappings) { mapping_budget_ = mappings; }

  std::uintptr_t base() const override { return base_; }
  std::size_t page_count() const override { return page_count_; }
  bool map(Run pages, bool huge) noexcept override;
  void unmap(Run pages) noexcept override;
  bool move(Run from, std::size_t to) noexcept override;
  std::size_t trim_unit() const override { return system_page_bytes_; }
  bool trim(std::size_t offset, std::size_t bytes) noexcept override;
  std::size_t resident_bytes(std::size_t page) const noexcept override;
  bool offers_huge_pages() const noexcept override;
  std::size_t idle_allowance() const noexcept override { return idle_allowance_; }
  void tidy() noexcept override;
  bool set_inherited(Run pages, bool inherited) noexcept override;

 private:
  struct Page {
    bool claimed;  // the kernel has a mapping of ours here
    bool backed;   // the range's user has memory here
    bool seam;     // a move may have made a kernel mapping start here
  };

  void* address(std::size_t page) const {
    return reinterpret_cast<void*>(base_ + page * kPageBytes);
  }
  bool claim(Run pages);
  bool replace(Run pages);
  bool remap(Run from, std::size_t to);
  void disclaim(Run pages);
  void disclaim_unneeded(Run pages);
  void set_backed(Run pages, bool backed);
  void set_seam(std::size_t page, bool seam);
  void update_idle_allowance();

  const std::uintptr_t base_;
  const std::size_t page_count_;
  const std::size_t system_page_bytes_;
  const bool system_has_huge_pages_;
  SparseTable<Page, 4096> pages_;
  std::size_t mapping_budget_;
  std::size_t seam_count_ = 0;
  std::size_t claimed_count_ = 0;
  std::size_t idle_allowance_ = kUnlimited;
  bool staked_ = false;
  bool kernel_keeps_source_ = true;        // MREMAP_DONTUNMAP, from Linux 5.7
  bool kernel_moves_across_seams_ = true;  // from Linux 6.17
};

}  // namespace memstow

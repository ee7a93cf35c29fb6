#pragma once

#include "device/device.h"
#include "util/sparse_table.h"

namespace memstow {

// The AddressRange for main memory. It claims addresses from the kernel page by page, as they are
// needed.
//
// The page after a backed one is kept readable, because vectorised kernels may read a little past
// a tensor's end, which malloc happens to tolerate.
class HostRange final : public AddressRange {
 public:
  HostRange(std::uintptr_t base, std::size_t page_count);
  ~HostRange() override;

  // Maps a marker just below the range, so that a search for free addresses finds this place taken.
  bool map_marker();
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
  void finish_unmapping() noexcept override;
  bool set_inherited(Run pages, bool inherited) noexcept override;

 private:
  struct Page {
    bool claimed;         // the kernel has a mapping of ours here
    bool backed;          // the range's user has memory here
    bool starts_mapping;  // a move or trim may have started a new kernel mapping here
  };

  void* address(std::size_t page) const {
    return reinterpret_cast<void*>(base_ + page * kPageBytes);
  }
  bool claim(Run pages);
  bool replace(Run pages);
  bool remap(Run from, std::size_t to);
  void unclaim(Run pages);
  void unclaim_unneeded(Run pages);
  void set_backed(Run pages, bool backed);
  void set_starts_mapping(std::size_t page, bool starts_mapping);
  void update_idle_allowance();

  const std::uintptr_t base_;
  const std::size_t page_count_;
  const std::size_t system_page_bytes_;
  const bool system_has_huge_pages_;
  SparseTable<Page, 4096> pages_;
  std::size_t mapping_budget_;
  std::size_t mapping_count_ = 0;
  std::size_t claimed_count_ = 0;
  std::size_t idle_allowance_ = kUnlimited;
  bool has_marker_ = false;
  bool kernel_keeps_source_ = true;           // MREMAP_DONTUNMAP, from Linux 5.7
  bool kernel_moves_across_mappings_ = true;  // from Linux 6.17
};

}  // namespace memstow

#pragma once

#include <atomic>
#include <memory>

#include "alloc/size_classes.h"
#include "alloc/zone.h"

namespace memstow {

// Cuts a zone into slabs, each holding small blocks of one class. Only find() is thread-safe.
class Slabs {
 public:
  // The zone is the first `address_bytes` of the pool.
  Slabs(PagePool& pool, std::size_t address_bytes);
  ~Slabs();

  struct Slab {
    Slab* previous;  // among the slabs of its class that have room
    Slab* next;
    std::uintptr_t address;
    std::uint32_t size_class;
    std::uint32_t inverse_size;  // turns a division into a multiplication
    std::uint16_t capacity;
    std::uint16_t free_count;
    std::unique_ptr<std::uint16_t[]> slots;  // requested sizes, then a stack of free slots

    std::uint16_t* free_slots() const { return slots.get() + capacity; }
    std::uint16_t slot_of(const void* data) const {
      return static_cast<std::uint16_t>(
          (reinterpret_cast<std::uintptr_t>(data) - address) * inverse_size >> 32);
    }
    SmallBlock block_at(void* data) const { return {data, &slots[slot_of(data)]}; }
  };

  // The slab that holds a live block; null for any other allocator's pointer.
  Slab* find(const void* data) const {
    const std::size_t offset = reinterpret_cast<std::uintptr_t>(data) - base_;
    if (!zone_.covers(offset)) return nullptr;
    const auto* entry = slab_by_unit_.find(offset / kUnitBytes);
    return entry ? entry->load(std::memory_order_relaxed) : nullptr;
  }

  bool has_room(std::size_t size_class) const { return with_room_[size_class].back() != nullptr; }
  Shortage add_slab(std::size_t size_class) noexcept;
  // The class must have room.
  SmallBlock take(std::size_t size_class) noexcept;
  void give_back(void* data) noexcept;

  void drop_empty_slabs() noexcept;
  void trim() noexcept { zone_.trim(); }

 private:
  static constexpr std::size_t kUnitBytes = 16 * KiB;

  static std::size_t slab_bytes(std::size_t size_class);
  void point_units_at(const Slab& slab, Slab* target) noexcept;
  void drop(Slab* slab) noexcept;

  const std::uintptr_t base_;
  Zone zone_;
  SparseTable<std::atomic<Slab*>, 2048> slab_by_unit_;
  std::array<LinkedList<Slab>, kClassCount> with_room_;
  std::size_t empty_bytes_ = 0;
};

}  // namespace memstow

#pragma once

#include <memory>

#include "alloc/heap/size_classes.h"
#include "alloc/heap/zone.h"

namespace memstow {

// The allocator of small blocks. It divides a zone into slabs, and each slab into equal slots of
// one size class. Only covers() and find() may be called without the heap's lock.
class Slabs {
 public:
  // The zone is the first `address_bytes` of the pool.
  Slabs(PagePool& pool, std::size_t address_bytes);

  struct Slab {
    Slab* previous;  // among the slabs of its class that have room
    Slab* next;
    std::size_t offset;
    std::size_t size_class;
    std::uint16_t capacity;
    std::uint16_t free_count;
    std::unique_ptr<std::uint16_t[]> slots;  // requested sizes, then a stack of free slots

    std::uint16_t* free_slots() const { return slots.get() + capacity; }
  };

  // The lookup entry for 16 KiB of a slab. It holds all that freeing a block needs, so that the
  // fast path never reads the Slab.
  struct Unit {
    std::uint16_t* requested_bytes;  // of the slab's slots; null where there is no slab
    std::uint32_t inverse_size;      // turns a division into a multiplication
    std::uint8_t size_class;
    std::uint8_t index;  // within the slab

    std::uint16_t slot_of(const void* data) const {
      const std::size_t offset =
          index * kUnitBytes + reinterpret_cast<std::uintptr_t>(data) % kUnitBytes;
      return static_cast<std::uint16_t>(offset * inverse_size >> 32);
    }
    SmallBlock block_at(void* data) const { return {data, requested_bytes + slot_of(data)}; }
  };

  bool covers(const void* data) const { return offset_of(data) < address_bytes_; }

  // The unit that holds a live block, or null for another allocator's pointer. Any other address
  // needs the heap's lock, since its slab may be dropped at any time.
  const Unit* find(const void* data) const {
    const Unit* unit = covers(data) ? units_.find(offset_of(data) / kUnitBytes) : nullptr;
    return unit && unit->requested_bytes ? unit : nullptr;
  }

  bool has_room(std::size_t size_class) const { return with_room_[size_class].back() != nullptr; }
  Shortage add_slab(std::size_t size_class) noexcept;
  // Takes a free slot. The class must have room.
  SmallBlock take(std::size_t size_class) noexcept;
  void give_back(void* data) noexcept;
  // Whether a slot starts at `data` and has been taken, by the program or by a thread's cache.
  bool is_taken(const void* data) const noexcept;

  void drop_empty_slabs() noexcept;
  // Whether slabs were dropped since drop_empty_slabs(). The few that remain of a burst,
  // empty or held by a thread's cache, lie scattered and each keep a whole page.
  bool has_shrunk() const noexcept { return has_shrunk_; }
  void trim() noexcept { zone_.trim(); }

 private:
  static constexpr std::size_t kUnitBytes = 16 * KiB;

  std::size_t offset_of(const void* data) const {
    return reinterpret_cast<std::uintptr_t>(data) - base_;
  }
  static std::size_t slab_bytes(std::size_t size_class);
  void drop(Slab* slab) noexcept;

  const std::uintptr_t base_;
  const std::size_t address_bytes_;
  SparseTable<Unit, 1024> units_;
  SparseTable<std::unique_ptr<Slab>, 1024> slabs_;  // each at its first unit
  Zone zone_;
  std::array<LinkedList<Slab>, kClassCount> with_room_;
  std::size_t empty_bytes_ = 0;
  bool has_shrunk_ = false;
};

}  // namespace memstow

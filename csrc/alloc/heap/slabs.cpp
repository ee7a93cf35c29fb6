#include "alloc/heap/slabs.h"

#include <algorithm>

namespace memstow {
namespace {

// Empty slabs are kept up to this total, so that a burst of small tensors need not make new ones.
constexpr std::size_t kMaxEmptyBytes = 2 * MiB;

}  // namespace

Slabs::Slabs(PagePool& pool, std::size_t address_bytes)
    : base_(pool.base()),
      address_bytes_(address_bytes),
      units_(address_bytes / kUnitBytes),
      slabs_(address_bytes / kUnitBytes),
      zone_(pool, {0, address_bytes}, kUnitBytes) {}

// The size of a class's slabs: the smallest that holds four blocks and wastes at most a sixteenth.
std::size_t Slabs::slab_bytes(std::size_t size_class) {
  static constexpr auto kSizes = [] {
    std::array<std::size_t, kClassCount> sizes{};
    for (std::size_t i = 0; i < kClassCount; ++i) {
      sizes[i] = round_up(4 * kClassBytes[i], kUnitBytes);
      while (sizes[i] % kClassBytes[i] > sizes[i] / 16) sizes[i] += kUnitBytes;
    }
    return sizes;
  }();
  return kSizes[size_class];
}

Shortage Slabs::add_slab(std::size_t size_class) noexcept {
  const std::size_t bytes = slab_bytes(size_class);
  const auto [shortage, offset] = zone_.take({bytes, kUnitBytes});
  if (shortage != Shortage::kNone) return shortage;
  std::unique_ptr<Slab> slab;
  const auto capacity = static_cast<std::uint16_t>(bytes / kClassBytes[size_class]);
  const Run units{offset / kUnitBytes, (offset + bytes) / kUnitBytes};
  try {
    units_.prepare(units.first, units.end);
    slabs_.prepare(units.first, units.first + 1);
    slab = std::make_unique<Slab>();
    slab->slots = std::make_unique<std::uint16_t[]>(2 * std::size_t{capacity});
  } catch (const std::bad_alloc&) {
    zone_.give_back(offset);
    return Shortage::kDevice;
  }
  slab->offset = offset;
  slab->size_class = size_class;
  slab->capacity = slab->free_count = capacity;
  for (std::uint16_t i = 0; i < capacity; ++i) {
    slab->free_slots()[i] = static_cast<std::uint16_t>(capacity - 1 - i);
  }
  for (std::uint8_t i = 0; i < units.size(); ++i) {
    units_[units.first + i] = {slab->slots.get(), UINT32_MAX / kClassBytes[size_class] + 1,
                               static_cast<std::uint8_t>(size_class), i};
  }
  with_room_[size_class].push_back(slab.get());
  slabs_[units.first] = std::move(slab);
  empty_bytes_ += bytes;
  return Shortage::kNone;
}

SmallBlock Slabs::take(std::size_t size_class) noexcept {
  Slab* slab = with_room_[size_class].back();
  if (slab->free_count == slab->capacity) empty_bytes_ -= slab_bytes(size_class);
  const std::size_t slot = slab->free_slots()[--slab->free_count];
  if (slab->free_count == 0) with_room_[size_class].remove(slab);
  return {reinterpret_cast<void*>(base_ + slab->offset + slot * kClassBytes[size_class]),
          &slab->slots[slot]};
}

bool Slabs::is_taken(const void* data) const noexcept {
  const Unit* const unit = find(data);
  if (!unit) return false;
  const std::size_t offset = offset_of(data);
  const Slab& slab = *slabs_[offset / kUnitBytes - unit->index];
  const std::size_t block_bytes = kClassBytes[slab.size_class];
  const std::size_t slot = (offset - slab.offset) / block_bytes;
  if (slot >= slab.capacity || offset != slab.offset + slot * block_bytes) return false;
  return std::count(slab.free_slots(), slab.free_slots() + slab.free_count, slot) == 0;
}

void Slabs::give_back(void* data) noexcept {
  const std::size_t unit = offset_of(data) / kUnitBytes;
  Slab* slab = slabs_[unit - units_[unit].index].get();
  if (slab->free_count == 0) with_room_[slab->size_class].push_back(slab);
  slab->free_slots()[slab->free_count++] = units_[unit].slot_of(data);
  if (slab->free_count < slab->capacity) return;
  empty_bytes_ += slab_bytes(slab->size_class);
  if (empty_bytes_ > kMaxEmptyBytes) drop(slab);
}

void Slabs::drop_empty_slabs() noexcept {
  for (const LinkedList<Slab>& slabs : with_room_) {
    for (Slab *slab = slabs.front(), *next = nullptr; slab && empty_bytes_ > 0; slab = next) {
      next = slab->next;
      if (slab->free_count == slab->capacity) drop(slab);
    }
  }
  has_shrunk_ = false;
}

void Slabs::drop(Slab* slab) noexcept {
  with_room_[slab->size_class].remove(slab);
  empty_bytes_ -= slab_bytes(slab->size_class);
  has_shrunk_ = true;
  const std::size_t first = slab->offset / kUnitBytes;
  for (std::size_t i = 0; i < slab_bytes(slab->size_class) / kUnitBytes; ++i)
    units_[first + i] = {};
  zone_.give_back(slab->offset);
  slabs_[first].reset();
}

}  // namespace memstow

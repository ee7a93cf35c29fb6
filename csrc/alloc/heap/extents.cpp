#include "alloc/heap/extents.h"

#include <algorithm>

#include "util/bytes.h"

namespace memstow {
namespace {

constexpr std::size_t kClaimsPerRange = 256;

}  // namespace

Extents::Extents(Run offsets, std::size_t unit) : offsets_(offsets), unit_(unit) {
  Extent& all = extents_[offsets.first];
  all.size = offsets.size();
  all.free_entry = free_.insert({kNoLane, offsets.size(), offsets.first}).first;
}

std::optional<Run> Extents::take(std::size_t bytes, std::size_t alignment, Lane lane) {
  if (bytes > offsets_.size()) return std::nullopt;
  const std::size_t size = round_up(bytes, unit_) + subtract_or_zero(alignment, unit_);
  auto best = best_fit(lane, size);
  if (best == extents_.end() && lane != kNoLane) claim(lane, size), best = best_fit(lane, size);
  if (best == extents_.end()) return std::nullopt;
  return carve(best, round_up(best->first, alignment), bytes);
}

Extents::ExtentMap::iterator Extents::best_fit(Lane lane, std::size_t size) {
  const auto best = free_.lower_bound({lane, size, 0});
  return best == free_.end() || best->lane != lane ? extents_.end() : extents_.find(best->offset);
}

// Gives a lane at least `size` more offsets. It gets many at once, so that its blocks lie together.
void Extents::claim(Lane lane, std::size_t size) {
  const auto extent = best_fit(kNoLane, size);
  if (extent == extents_.end()) return;
  const std::size_t wanted = std::max(size, round_down(offsets_.size() / kClaimsPerRange, unit_));
  if (extent->second.size > wanted) split(extent, extent->first + wanted);
  extent->second.lane = lane;
  coalesce(extent, free_.extract(extent->second.free_entry));
}

void Extents::unclaim() noexcept {
  while (!free_.empty() && free_.rbegin()->lane != kNoLane) {
    const auto extent = extents_.find(free_.rbegin()->offset);
    extent->second.lane = kNoLane;
    coalesce(extent, free_.extract(extent->second.free_entry));
  }
}

std::optional<Run> Extents::take_at(std::size_t offset, std::size_t bytes) {
  if (!covers(offset) || offset % unit_ != 0 || bytes == 0) return std::nullopt;
  const auto extent = std::prev(extents_.upper_bound(offset));
  const std::size_t room = extent->first + extent->second.size - offset;
  if (!extent->second.is_free() || bytes > room) return std::nullopt;
  return carve(extent, offset, bytes);
}

std::size_t Extents::top() const {
  const auto& [first, last] = *extents_.rbegin();
  return last.is_free() ? first : offsets_.end;
}

// Takes `bytes` at offset `first` out of a free extent, and leaves the rest of the extent free.
Run Extents::carve(ExtentMap::iterator extent, std::size_t first, std::size_t bytes) {
  const std::size_t size = round_up(bytes, unit_);
  try {
    if (first > extent->first) extent = split(extent, first);
    if (extent->second.size > size) split(extent, first + size);
  } catch (const std::bad_alloc&) {
    coalesce(extent, free_.extract(extent->second.free_entry));
    throw;
  }
  extent->second.spare_node = free_.extract(extent->second.free_entry);
  extent->second.requested_bytes = bytes;
  return Run{first, first + size};
}

std::optional<Extents::Taken> Extents::find(std::size_t offset) const noexcept {
  const auto extent = extents_.find(offset);
  if (extent == extents_.end() || extent->second.is_free()) return std::nullopt;
  return describe(*extent);
}

std::optional<Run> Extents::resized(std::size_t offset, std::size_t bytes) const noexcept {
  const auto extent = extents_.find(offset);
  if (extent == extents_.end() || extent->second.is_free()) return std::nullopt;
  const auto above = std::next(extent);
  const bool may_grow = above != extents_.end() && above->second.is_free_for(extent->second.lane);
  if (bytes > extent->second.size + (may_grow ? above->second.size : 0)) return std::nullopt;
  return Run{offset, offset + round_up(bytes, unit_)};
}

void Extents::resize(std::size_t offset, std::size_t bytes) {
  const auto extent = extents_.find(offset), above = std::next(extent);
  const std::size_t end = offset + extent->second.size, new_end = offset + round_up(bytes, unit_);
  const Lane lane = extent->second.lane;
  if (new_end != end && above != extents_.end() && above->second.is_free_for(lane)) {
    // The free neighbour's nodes are reused, so nothing is allocated.
    FreeSet::node_type listing = free_.extract(above->second.free_entry);
    ExtentMap::node_type neighbour = extents_.extract(above);
    neighbour.mapped().size = end + neighbour.mapped().size - new_end;
    neighbour.key() = new_end;
    if (neighbour.mapped().size > 0) {
      list_as_free(extents_.insert(std::move(neighbour)).position, std::move(listing));
    }
  } else if (new_end < end) {
    add_free(above, {new_end, end}, lane);
  }
  extent->second.size = new_end - offset;
  extent->second.requested_bytes = bytes;
}

std::optional<Extents::Taken> Extents::give_back(std::size_t offset) noexcept {
  const auto extent = extents_.find(offset);
  if (extent == extents_.end() || extent->second.is_free()) return std::nullopt;
  const Taken returned = describe(*extent);
  coalesce(extent, std::move(extent->second.spare_node));
  return returned;
}

Extents::ExtentMap::iterator Extents::add_free(ExtentMap::iterator next, Run offsets, Lane lane) {
  const auto extent = extents_.try_emplace(next, offsets.first);
  try {
    extent->second.free_entry = free_.insert({lane, offsets.size(), offsets.first}).first;
  } catch (const std::bad_alloc&) {
    extents_.erase(extent);
    throw;
  }
  extent->second.size = offsets.size();
  extent->second.lane = lane;
  return extent;
}

// Cuts a free extent in two and returns the upper part.
Extents::ExtentMap::iterator Extents::split(ExtentMap::iterator whole, std::size_t at) {
  const auto upper =
      add_free(std::next(whole), {at, whole->first + whole->second.size}, whole->second.lane);
  whole->second.size -= upper->second.size;
  list_as_free(whole, free_.extract(whole->second.free_entry));
  return upper;
}

void Extents::list_as_free(ExtentMap::iterator extent, FreeSet::node_type node) {
  node.value() = {extent->second.lane, extent->second.size, extent->first};
  extent->second.free_entry = free_.insert(std::move(node)).position;
}

// Merges an extent with the free neighbours of its lane, and lists the result as free.
void Extents::coalesce(ExtentMap::iterator extent, FreeSet::node_type node) {
  const Lane lane = extent->second.lane;
  if (const auto above = std::next(extent);
      above != extents_.end() && above->second.is_free_for(lane)) {
    extent->second.size += above->second.size;
    free_.erase(above->second.free_entry);
    extents_.erase(above);
  }
  if (extent != extents_.begin()) {
    if (const auto below = std::prev(extent); below->second.is_free_for(lane)) {
      below->second.size += extent->second.size;
      free_.erase(below->second.free_entry);
      extents_.erase(extent);
      extent = below;
    }
  }
  list_as_free(extent, std::move(node));
}

}  // namespace memstow

#include "alloc/extents.h"

#include "util/bytes.h"

namespace memstow {

Extents::Extents(Run offsets, std::size_t unit) : offsets_(offsets), unit_(unit) {
  Extent& all = extents_[offsets.first];
  all.size = offsets.size();
  all.listed = free_.emplace(offsets.size(), offsets.first).first;
}

std::optional<Run> Extents::take(std::size_t bytes, std::size_t alignment) {
  if (bytes > offsets_.size()) return std::nullopt;
  const std::size_t size = round_up(bytes, unit_);
  const auto best = free_.lower_bound({size + subtract_or_zero(alignment, unit_), 0});
  if (best == free_.end()) return std::nullopt;
  return carve(extents_.find(best->second), round_up(best->second, alignment), bytes);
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

Run Extents::carve(ExtentMap::iterator extent, std::size_t first, std::size_t bytes) {
  const std::size_t size = round_up(bytes, unit_);
  try {
    if (first > extent->first) extent = split(extent, first);
    if (extent->second.size > size) split(extent, first + size);
  } catch (const std::bad_alloc&) {
    coalesce(extent, free_.extract(extent->second.listed));
    throw;
  }
  extent->second.parked = free_.extract(extent->second.listed);
  extent->second.requested_bytes = bytes;
  return Run{first, first + size};
}

std::optional<Extents::Returned> Extents::give_back(std::size_t offset) noexcept {
  const auto extent = extents_.find(offset);
  if (extent == extents_.end() || extent->second.is_free()) return std::nullopt;
  const Returned returned{{offset, offset + extent->second.size}, extent->second.requested_bytes};
  coalesce(extent, std::move(extent->second.parked));
  return returned;
}

// Cuts a free extent in two and returns the upper part.
Extents::ExtentMap::iterator Extents::split(ExtentMap::iterator whole, std::size_t at) {
  const std::size_t upper_size = whole->first + whole->second.size - at;
  const auto upper = extents_.try_emplace(std::next(whole), at);
  try {
    upper->second.listed = free_.emplace(upper_size, at).first;
  } catch (const std::bad_alloc&) {
    extents_.erase(upper);
    throw;
  }
  upper->second.size = upper_size;
  whole->second.size -= upper_size;
  list_as_free(whole, free_.extract(whole->second.listed));
  return upper;
}

void Extents::list_as_free(ExtentMap::iterator extent, FreeSet::node_type node) {
  node.value() = {extent->second.size, extent->first};
  extent->second.listed = free_.insert(std::move(node)).position;
}

void Extents::coalesce(ExtentMap::iterator extent, FreeSet::node_type node) {
  if (const auto above = std::next(extent); above != extents_.end() && above->second.is_free()) {
    extent->second.size += above->second.size;
    free_.erase(above->second.listed);
    extents_.erase(above);
  }
  if (extent != extents_.begin()) {
    if (const auto below = std::prev(extent); below->second.is_free()) {
      below->second.size += extent->second.size;
      free_.erase(below->second.listed);
      extents_.erase(extent);
      extent = below;
    }
  }
  list_as_free(extent, std::move(node));
}

}  // namespace memstow

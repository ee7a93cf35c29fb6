#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <set>

#include "device/streams.h"
#include "util/runs.h"

namespace memstow {

// A best-fit allocator of offset ranges ("extents"), which merges free neighbours. It handles only
// numbers, and never touches memory. Not thread-safe.
//
// A lane claims offsets that no lane has, and keeps them after they are given back.
class Extents {
 public:
  // Extents start and end on multiples of `unit`.
  Extents(Run offsets, std::size_t unit);

  bool covers(std::size_t offset) const { return offset - offsets_.first < offsets_.size(); }

  // Takes the smallest free extent that fits, and the lowest among equals. May throw
  // std::bad_alloc, changing nothing.
  std::optional<Run> take(std::size_t bytes, std::size_t alignment, Lane lane = kNoLane);
  // Takes the free extents away from their lanes.
  void unclaim() noexcept;

  // Takes the extent at a given offset. Returns nothing unless all of it is free.
  std::optional<Run> take_at(std::size_t offset, std::size_t bytes);
  // Where the highest taken extent ends, or the start if there is none.
  std::size_t top() const;

  struct Taken {
    Run extent;
    std::size_t requested_bytes;
  };
  // These two are empty if no taken extent starts at `offset`.
  std::optional<Taken> find(std::size_t offset) const noexcept;
  std::optional<Taken> give_back(std::size_t offset) noexcept;

  // The extent that a taken one would become at size `bytes`. Empty if it cannot grow in place.
  std::optional<Run> resized(std::size_t offset, std::size_t bytes) const noexcept;
  // Applies a size that resized() has allowed. May throw std::bad_alloc when shrinking, changing
  // nothing.
  void resize(std::size_t offset, std::size_t bytes);

  template <typename Visit>
  void for_each_free(std::size_t least_bytes, Visit visit) const {
    for (auto it = free_.lower_bound({kNoLane, least_bytes, 0}); it != free_.end(); ++it) {
      if (it->size >= least_bytes) visit(Run{it->offset, it->offset + it->size});
    }
  }

 private:
  struct Listing {
    Lane lane;
    std::size_t size, offset;
    auto operator<=>(const Listing&) const = default;
  };
  using FreeSet = std::set<Listing>;
  struct Extent {
    Lane lane = kNoLane;
    std::size_t size = 0;
    std::size_t requested_bytes = 0;
    // A taken extent keeps its node of the free set, so that giving it back never allocates.
    FreeSet::node_type spare_node;
    FreeSet::iterator free_entry;  // valid while free

    bool is_free() const { return spare_node.empty(); }
    bool is_free_for(Lane taker) const { return is_free() && lane == taker; }
  };
  using ExtentMap = std::map<std::size_t, Extent>;

  static Taken describe(const ExtentMap::value_type& entry) {
    const auto& [offset, extent] = entry;
    return {{offset, offset + extent.size}, extent.requested_bytes};
  }
  ExtentMap::iterator best_fit(Lane lane, std::size_t size);
  void claim(Lane lane, std::size_t size);
  Run carve(ExtentMap::iterator extent, std::size_t first, std::size_t bytes);
  ExtentMap::iterator add_free(ExtentMap::iterator next, Run offsets, Lane lane);
  ExtentMap::iterator split(ExtentMap::iterator whole, std::size_t at);
  void list_as_free(ExtentMap::iterator extent, FreeSet::node_type node);
  void coalesce(ExtentMap::iterator extent, FreeSet::node_type node);

  Run offsets_;
  std::size_t unit_;
  ExtentMap extents_;
  FreeSet free_;
};

}  // namespace memstow

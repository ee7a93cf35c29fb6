#include "check/collisions.h"

#include <algorithm>
#include <map>
#include <stdexcept>
#include <tuple>

namespace memstow {

std::vector<std::pair<std::size_t, std::size_t>> find_collisions(
    const std::vector<std::int64_t>& sizes, const std::vector<std::int64_t>& lowers,
    const std::vector<std::int64_t>& uppers, const std::vector<std::int64_t>& offsets,
    std::size_t most) {
  const std::size_t count = sizes.size();
  if (lowers.size() != count || uppers.size() != count || offsets.size() != count) {
    throw std::invalid_argument("the arrays differ in length");
  }
  std::vector<std::tuple<std::int64_t, bool, std::size_t>> events;  // (time, starts, buffer)
  events.reserve(2 * count);
  for (std::size_t i = 0; i < count; ++i) {
    if (sizes[i] == 0 || lowers[i] >= uppers[i]) continue;
    events.emplace_back(lowers[i], true, i);
    events.emplace_back(uppers[i], false, i);
  }
  std::sort(events.begin(), events.end());

  std::vector<std::pair<std::size_t, std::size_t>> collisions;
  // By offset. A buffer that collides is left out, so these never overlap each other.
  std::map<std::int64_t, std::size_t> live;
  std::vector<decltype(live)::iterator> places(count, live.end());
  for (const auto& [time, starts, buffer] : events) {
    if (!starts) {
      if (places[buffer] != live.end()) live.erase(places[buffer]);
      continue;
    }
    const std::int64_t offset = offsets[buffer];
    const auto above = live.lower_bound(offset);
    const auto below = above == live.begin() ? live.end() : std::prev(above);
    if (above != live.end() && above->first - offset < sizes[buffer]) {
      collisions.emplace_back(above->second, buffer);
    } else if (below != live.end() && offset - below->first < sizes[below->second]) {
      collisions.emplace_back(below->second, buffer);
    } else {
      places[buffer] = live.emplace_hint(above, offset, buffer);
    }
    if (collisions.size() >= most) break;
  }
  return collisions;
}

}  // namespace memstow

#include "step/recording.h"

#include <algorithm>

#include "alloc/allocator.h"
#include "util/bytes.h"

namespace memstow::step {

std::size_t lower_bound_of(const Recording& recording) {
  std::vector<std::size_t> freed(recording.size() + 1);
  std::size_t live = 0, peak = 0;
  for (std::size_t time = 0; time < recording.size(); ++time) {
    live -= freed[time];
    const Block& block = recording[time];
    if (!block.is_planned()) continue;
    const std::size_t size = round_up(block.size, kMinAlignment);
    freed[block.death] += size;
    peak = std::max(peak, live += size);
  }
  return peak;
}

bool have_same_lifetimes(const Recording& a, const Recording& b) {
  return std::ranges::equal(a, b, {}, &Block::death, &Block::death) &&
         std::ranges::equal(a, b, {}, &Block::lane, &Block::lane);
}

bool covers(const Recording& larger, const Recording& smaller) {
  return std::ranges::equal(larger, smaller, [](const Block& slot, const Block& block) {
    return !slot.is_planned() || (slot.size >= block.size && !block.is_lazy);
  });
}

Recording merged(Recording a, const Recording& b) {
  for (std::size_t i = 0; i < a.size(); ++i) {
    a[i].size = std::max(a[i].size, b[i].size);
    a[i].is_lazy |= b[i].is_lazy;
  }
  return a;
}

}  // namespace memstow::step

#include "pack/problem.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "util/bytes.h"

namespace memstow::pack {
namespace {

std::vector<Item> padded_items(const Buffers& buffers, std::int64_t alignment) {
  const std::size_t count = buffers.sizes.size();
  if (buffers.lowers.size() != count || buffers.uppers.size() != count || count > INT32_MAX / 2) {
    throw std::invalid_argument("the arrays differ in length, or are too long");
  }
  if (alignment < 1) throw std::invalid_argument("alignment must be positive");
  std::vector<Item> items;
  items.reserve(count);
  Height total = 0;
  for (std::size_t i = 0; i < count; ++i) {
    if (buffers.sizes[i] < 0 || buffers.lowers[i] >= buffers.uppers[i]) {
      throw std::invalid_argument("a buffer has a negative size or an empty lifetime");
    }
    const Height size = round_up(Height(buffers.sizes[i]), Height(alignment));
    if (size > INT64_MAX - total) {
      throw std::invalid_argument("the sizes overflow: together they pass 2**63 - 1 bytes");
    }
    total += size;
    const auto lifetime =
        static_cast<double>(Height(buffers.uppers[i]) - Height(buffers.lowers[i]));
    if (size > 0) items.push_back({0, 0, size, lifetime, static_cast<int>(i)});
  }
  return items;
}

// Sweeps time, ends before starts, closing a section at each end that follows a start. Leaves the
// items in order of their start, and returns the number of sections.
int assign_sections(const Buffers& buffers, std::vector<Item>& items) {
  const auto events_at = [&](std::span<const std::int64_t> times) {
    std::vector<std::pair<std::int64_t, int>> events(items.size());
    for (int i = 0; i < std::ssize(items); ++i) events[i] = {times[items[i].input_index], i};
    std::ranges::stable_sort(events);
    return events;
  };
  const auto starts = events_at(buffers.lowers), ends = events_at(buffers.uppers);
  int section = 0;
  auto start = starts.begin();
  for (const auto& [time, item] : ends) {
    const auto first_new = start;
    for (; start != starts.end() && start->first < time; ++start)
      items[start->second].first = section;
    section += start != first_new;
    items[item].end = section;
  }
  std::vector<Item> sorted;
  sorted.reserve(items.size());
  for (const auto& [time, item] : starts) sorted.push_back(items[item]);
  items = std::move(sorted);
  return section;
}

// For each item, the highest load among its sections.
std::vector<Height> highest_loads_of(const std::vector<Item>& items,
                                     const std::vector<Height>& loads) {
  // Sweeping backwards, this holds the sections higher than all between them and the sweep.
  std::vector<int> records;
  std::vector<Height> highest(items.size());
  int section = static_cast<int>(loads.size());
  for (std::size_t i = items.size(); i-- > 0;) {
    while (section > items[i].first) {
      --section;
      while (!records.empty() && loads[records.back()] <= loads[section]) records.pop_back();
      records.push_back(section);
    }
    highest[i] = loads[*std::ranges::upper_bound(records, items[i].end, std::greater{})];
  }
  return highest;
}

}  // namespace

Problem::Problem(const Buffers& buffers, std::int64_t alignment)
    : items(padded_items(buffers, alignment)) {
  for (const Item& item : items) unit = std::gcd(unit, item.size);
  loads.resize(static_cast<std::size_t>(assign_sections(buffers, items)) + 1);
  for (Item& item : items) {
    item.size /= unit;
    loads[item.first] += item.size;
    loads[item.end] -= item.size;
  }
  std::partial_sum(loads.begin(), loads.end(), loads.begin());
  lower_bound = std::ranges::max(loads);
  loads.pop_back();
  highest_loads = highest_loads_of(items, loads);
}

Height Problem::height_of(const std::vector<Height>& offsets) const {
  Height height = 0;
  for (std::size_t i = 0; i < items.size(); ++i) {
    height = std::max(height, offsets[i] + items[i].size);
  }
  return height;
}

}  // namespace memstow::pack

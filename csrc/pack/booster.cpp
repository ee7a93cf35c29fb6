#include "pack/booster.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace memstow::pack {
namespace {

constexpr int kMaxStalePasses = 30;

}  // namespace

Booster::Booster(const Problem& problem)
    : problem_(problem),
      skyline_(problem),
      tie_order_(problem.items.size()),
      order_(problem.items.size()),
      stale_passes_(kMaxStalePasses) {
  walk_.keys.resize(problem.items.size());
  walk_.offsets.resize(problem.items.size());
  std::iota(tie_order_.begin(), tie_order_.end(), 0);
  std::ranges::stable_sort(tie_order_, std::greater{}, [&](int i) {
    return std::pair(problem.items[i].lifetime, problem.items[i].size);
  });
}

const std::vector<Height>* Booster::next_pass(Deadline& deadline) {
  const bool is_first_round = passes_ < kRankings;
  const bool from_best = !is_first_round && passes_ % 2 == 0;
  Attempt& attempt = from_best ? variant_ : walk_;
  if (is_first_round) {
    use_ranking(static_cast<int>(passes_));
  } else if (from_best) {
    variant_ = best_;
    boost(variant_);
  } else if (stale_passes_ >= kMaxStalePasses) {
    std::ranges::sort(results_);
    use_ranking(results_[cycle_++ % kRankings].second);
    cycle_best_ = UINT64_MAX;
  } else {
    boost(walk_);
  }
  sort_by(attempt.keys);
  if (!skyline_.place(order_, deadline, passes_ > 0, attempt.offsets)) return nullptr;

  attempt.height = problem_.height_of(attempt.offsets);
  if (attempt.height <= best_.height) best_ = attempt;
  if (is_first_round) {
    results_[passes_] = {attempt.height, static_cast<int>(passes_)};
  } else if (!from_best) {
    stale_passes_ = attempt.height < cycle_best_ ? 0 : stale_passes_ + 1;
    cycle_best_ = std::min(cycle_best_, attempt.height);
  }
  ++passes_;
  return &attempt.offsets;
}

void Booster::use_ranking(int ranking) {
  if (ranking < 2) return use_pressure_length(ranking == 0 ? 24 : 6);
  for (std::size_t i = 0; i < walk_.keys.size(); ++i) {
    const double lifetime = problem_.items[i].lifetime;
    const auto size = static_cast<double>(problem_.items[i].size);
    const std::array keys{lifetime * size, static_cast<double>(problem_.highest_loads[i]),
                          lifetime * std::sqrt(size), size};
    walk_.keys[i] = keys[ranking - 2];
  }
}

// Ranks items by their length, with each section weighted by how near its load is to the highest.
void Booster::use_pressure_length(int power) {
  std::vector<double> before(problem_.loads.size() + 1);
  for (std::size_t s = 0; s < problem_.loads.size(); ++s) {
    const double pressure =
        static_cast<double>(problem_.loads[s]) / static_cast<double>(problem_.lower_bound);
    before[s + 1] = before[s] + std::pow(pressure, power) + 1e-6;
  }
  for (std::size_t i = 0; i < walk_.keys.size(); ++i) {
    walk_.keys[i] = before[problem_.items[i].end] - before[problem_.items[i].first];
  }
}

// Raises, by a random factor, the key of each item that shares a section with an item which ended
// above the lower bound.
void Booster::boost(Attempt& attempt) {
  std::vector<int> offenders(problem_.loads.size() + 1), marked_before(offenders.size());
  for (std::size_t i = 0; i < attempt.keys.size(); ++i) {
    const Item& item = problem_.items[i];
    if (attempt.offsets[i] + item.size <= problem_.lower_bound) continue;
    ++offenders[item.first];
    --offenders[item.end];
  }
  std::partial_sum(offenders.begin(), offenders.end(), offenders.begin());
  for (std::size_t s = 0; s < problem_.loads.size(); ++s) {
    marked_before[s + 1] = marked_before[s] + (offenders[s] > 0);
  }
  for (std::size_t i = 0; i < attempt.keys.size(); ++i) {
    const Item& item = problem_.items[i];
    if (marked_before[item.end] > marked_before[item.first])
      attempt.keys[i] *= 1 + 0.5 * random_.uniform();
  }
}

void Booster::sort_by(const std::vector<double>& keys) {
  std::vector<std::pair<double, int>> keyed;
  keyed.reserve(keys.size());
  for (const int item : tie_order_) keyed.emplace_back(keys[item], item);
  std::ranges::stable_sort(keyed, std::greater{}, &std::pair<double, int>::first);
  std::ranges::transform(keyed, order_.begin(), &std::pair<double, int>::second);
}

}  // namespace memstow::pack

#include "recompute/schedule.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <ranges>
#include <set>
#include <stdexcept>

#include "recompute/rearrange.h"
#include "recompute/splits.h"

namespace memstow::recompute {
namespace {

// A sequence may grow to this many times its length, which bounds the time to find and to run it.
constexpr std::size_t kMaxGrowth = 8;
// How many useful splits are evaluated before the best is taken, and how many are tried at most.
constexpr int kSplitsCompared = 4, kMaxSplitsTried = 200;
// Work budgets, counted in ops of the sequences evaluated: about a second, and about a minute.
constexpr std::int64_t kPolishSteps = 25'000'000, kMaxSteps = 2'000'000'000;
// A graph with more ops than this is deep, and its search takes shortcuts. It tries short splits
// first, since building a long one walks through the whole model, and it splits repeated layers
// together.
constexpr std::size_t kDeepOps = 1000;
constexpr int kShortSplit = 96;
constexpr int kMaxFruitlessRounds = 150;
// The descent ends when it cannot gain this share of the peak.
constexpr Bytes kFinestShareOfPeak = 512;
constexpr double kQuickReorder = 0.05;
// Splits are applied together if they gain at least this share of what the best does, for their
// cost.
constexpr double kLeastWorthOfBatch = 0.5;

// A local search that adds and removes remats to meet a target peak at a low cost. A remat
// (rematerialization) is a second or later run of an op.
class Search {
 public:
  Search(const Problem& problem, std::vector<double> costs, std::size_t listed_length,
         Deadline& deadline, std::int64_t most_steps = kMaxSteps)
      : problem_(problem),
        costs_(std::move(costs)),
        most_length_(kMaxGrowth * listed_length),
        is_deep_(listed_length > kDeepOps),
        most_steps_(most_steps),
        deadline_(deadline),
        trial_(problem),
        best_trial_(problem) {
    // Give every op some cost, so that no ratio divides by zero.
    const double least = 1e-6 * std::max(std::ranges::max(costs_), 1e-9);
    for (double& cost : costs_) cost = std::max(cost, least);
    least_cost_ = least;
  }

  double cost_of(const Timeline& timeline) const {
    double total = 0;
    for (const int op : timeline.ops) total += costs_[op];
    return total;
  }

  // Splits values at the peak until it is at the target. False if it gets stuck above.
  bool shrink(Timeline& timeline, Bytes target, double noise = 0) {
    while (timeline.peak > target) {
      if (is_deep_ && split_once(timeline, target, noise, kShortSplit)) continue;
      if (!split_once(timeline, target, noise, timeline.length())) return false;
    }
    return true;
  }

  // Drops every remat that the target peak leaves room for, the costliest per byte first.
  void relax(Timeline& timeline, Bytes target) {
    std::vector<int> steps = remats_in(timeline);
    std::ranges::stable_sort(steps, std::greater(), [&](int step) {
      const int op = timeline.ops[step];
      return costs_[op] / static_cast<double>(1 + problem_.sizes[problem_.ops[op].writes.front()]);
    });
    Sequence marked = timeline.ops;
    std::iota(timeline.positions.begin(), timeline.positions.end(), 0);
    double cost = cost_of(timeline);
    for (const int step : steps) {
      const auto found = std::ranges::lower_bound(timeline.positions, step);
      if (found == timeline.positions.end() || *found != step) continue;
      if (!may_drop(timeline, static_cast<int>(found - timeline.positions.begin()), target))
        continue;
      const int op = std::exchange(marked[step], kNone);
      if (evaluate(marked) && trial_.peak <= target && cost_of(trial_) <= cost) {
        std::swap(timeline, trial_);
        cost = cost_of(timeline);
      } else {
        marked[step] = op;
      }
    }
  }

  // Removes a few random remats and meets the target again, for as long as that finds cheaper
  // sequences.
  void polish(Timeline& best, Bytes target) {
    const std::int64_t last_step = steps_taken_ + kPolishSteps;
    for (int fruitless = 0; fruitless < kMaxFruitlessRounds && steps_taken_ < last_step;) {
      ++fruitless;
      const std::vector<int> remats = remats_in(best);
      if (remats.empty()) return;
      Sequence marked = best.ops;
      const std::size_t first = random_() % remats.size();
      const std::size_t end = std::min(remats.size(), first + 1 + random_() % 16);
      for (std::size_t i = first; i < end; ++i) marked[remats[i]] = kNone;
      if (!evaluate(recompute_forgotten(problem_, without_gaps(marked)))) continue;
      Timeline attempt = trial_;
      if (!shrink(attempt, target, 0.5)) continue;
      relax(attempt, target);
      if (cost_of(attempt) < cost_of(best) - least_cost_) best = attempt, fruitless = 0;
    }
  }

  // Lowers the peak in ever smaller strides, until it is at most `enough`. That only decides where
  // it stops, so every budget sees the same series of peaks.
  void descend(Timeline& best, Bytes enough) {
    for (Bytes share = 8; best.peak > enough && share <= kFinestShareOfPeak;) {
      const Bytes target = best.peak - best.peak / share - 1;
      Timeline attempt = best;
      const bool reached = shrink_and_rearrange(attempt, target);
      if (attempt.peak < best.peak) {
        relax(attempt, attempt.peak);
        best = attempt;
      }
      if (!reached) share *= 4;
      if (steps_taken_ > most_steps_) return;
    }
  }

  // Like shrink(), but tries reordering whenever splitting gets stuck.
  bool shrink_and_rearrange(Timeline& timeline, Bytes target) {
    while (!shrink(timeline, target)) {
      const bool is_valid = evaluate(rearrange(problem_, timeline, kQuickReorder, deadline_));
      if (!is_valid || trial_.peak >= timeline.peak) return false;
      std::swap(timeline, trial_);
      if (timeline.peak <= target) break;
      // Only a lower peak counts from here on, or splitting and moving might take turns for ever.
      Timeline attempt = timeline;
      if (!shrink(attempt, target) && attempt.peak >= timeline.peak) return false;
      timeline = attempt;
    }
    return true;
  }

 private:
  // Loads a sequence into trial_. Returns false if it is invalid or too long, or the work budget is
  // spent.
  bool evaluate(const Sequence& sequence) {
    deadline_.passed();
    steps_taken_ += std::ssize(sequence);
    return steps_taken_ <= most_steps_ && sequence.size() <= most_length_ &&
           trial_.assign(sequence);
  }

  // Applies the split that removes the most excess for its cost. Returns false if none helps.
  bool split_once(Timeline& timeline, Bytes target, double noise, int longest) {
    if (steps_taken_ > most_steps_) return false;
    auto [splits, work] = propose_splits(problem_, costs_, timeline, target, longest);
    steps_taken_ += 2 * timeline.length() + work;
    for (Split& split : splits) split.score *= jitter(noise);
    std::ranges::stable_sort(splits, std::greater(), &Split::score);

    const double excess = timeline.excess_over(target), cost = cost_of(timeline);
    double best_worth = 0;
    int compared = 0;
    const Split* best = nullptr;
    for (const Split& split : splits | std::views::take(kMaxSplitsTried)) {
      if (!evaluate(with_splits(problem_, {&split}, timeline.ops))) continue;
      const double gain = excess - trial_.excess_over(target);
      if (gain <= 0) continue;
      const double worth = jitter(noise) * gain / std::max(cost_of(trial_) - cost, least_cost_);
      if (worth > best_worth) best_worth = worth, best = &split, std::swap(best_trial_, trial_);
      if (++compared == kSplitsCompared) break;
    }
    if (!best) return false;
    for (auto batch = repeats_of(*best, splits, timeline.peak - target);
         is_deep_ && batch.size() > 1; batch.resize(batch.size() / 2)) {
      if (!evaluate(with_splits(problem_, batch, timeline.ops))) continue;
      const double gain = excess - trial_.excess_over(target);
      const double added_cost = std::max(cost_of(trial_) - cost, least_cost_);
      if (gain / added_cost < kLeastWorthOfBatch * best_worth) continue;
      std::swap(best_trial_, trial_);
      break;
    }
    std::swap(timeline, best_trial_);
    return true;
  }

  // The same split in each repeat of a layer, the best first, as far as `excess` calls for them.
  // Applying them together spares a search for each.
  std::vector<const Split*> repeats_of(const Split& best, const std::vector<Split>& splits,
                                       Bytes excess) const {
    std::vector<const Split*> batch{&best};
    std::vector<char> is_used(problem_.ops.size());
    const auto use = [&](const Split& split) {
      for (const int op : split.remat_ops) is_used[op] = 1;
    };
    use(best);
    for (const Split& split : splits) {
      if (std::ssize(batch) * best.freed >= excess - best.freed) break;
      if (split.freed != best.freed || split.cost != best.cost ||
          split.replaces_later_runs != best.replaces_later_runs ||
          split.score < kLeastWorthOfBatch * best.score ||
          std::ranges::any_of(split.remat_ops, [&](int op) { return is_used[op]; })) {
        continue;
      }
      batch.push_back(&split);
      use(split);
    }
    return batch;
  }

  // A quick test of whether the target could still be met without the remat at `step`. The earlier
  // result would be held across the fullest step since its last read, and at best that frees what
  // was held there for the remat alone.
  bool may_drop(const Timeline& timeline, int step, Bytes target) {
    for (int index = timeline.first_value_of(step), end = timeline.first_value_of(step + 1);
         index < end; ++index) {
      const Timeline::Value& value = timeline.values[index];
      if (value.death == step || value.earlier == kNone) continue;
      const Timeline::Value& earlier = timeline.values[value.earlier];
      if (!timeline.may_read(earlier, value.death)) return false;
      if (earlier.death + 1 >= step) continue;
      const auto begin = timeline.during.begin();
      const auto fullest = std::max_element(begin + earlier.death + 1, begin + step);
      const Bytes over = *fullest + problem_.sizes[value.storage] - target;
      if (over > 0 && over > held_for(timeline, step, static_cast<int>(fullest - begin)))
        return false;
    }
    return true;
  }

  // The bytes that are live at `moment` only for the later `step`, or for the steps that feed it.
  Bytes held_for(const Timeline& timeline, int step, int moment) const {
    Bytes held = 0;
    for (std::set<int> pending{step}; !pending.empty();) {
      const int reader = pending.extract(std::prev(pending.end())).value();
      for (const int index : timeline.reads_at(reader)) {
        const Timeline::Value& value = timeline.values[index];
        if (value.death != reader) continue;
        if (value.birth <= moment) {
          held += problem_.sizes[value.storage];
        } else if (problem_.ops[timeline.ops[value.birth]].is_pure) {
          pending.insert(value.birth);
        }
      }
    }
    return held;
  }

  // The steps that are remats: they write a storage that was written before.
  std::vector<int> remats_in(const Timeline& timeline) const {
    std::vector<bool> is_written(problem_.sizes.size());
    std::vector<int> steps;
    for (const Timeline::Value& value : timeline.values) {
      if (is_written[value.storage] && (steps.empty() || steps.back() != value.birth)) {
        steps.push_back(value.birth);
      }
      is_written[value.storage] = true;
    }
    return steps;
  }

  static Sequence without_gaps(Sequence marked) {
    std::erase(marked, kNone);
    return marked;
  }

  double jitter(double noise) {
    return noise == 0 ? 1 : 1 + noise * (static_cast<double>(random_() % 2001) / 1000 - 1);
  }

  const Problem& problem_;
  std::vector<double> costs_;
  double least_cost_;
  const std::size_t most_length_;
  const bool is_deep_;
  const std::int64_t most_steps_;
  Deadline& deadline_;
  Timeline trial_, best_trial_;
  std::int64_t steps_taken_ = 0;
  std::mt19937 random_;
};

std::vector<double> bytes_touched(const Problem& problem) {
  std::vector<double> costs;
  for (const Problem::Op& op : problem.ops) {
    Bytes bytes = 0;
    for (const int storage : op.reads) bytes += problem.sizes[storage];
    for (const int storage : op.writes) bytes += problem.sizes[storage];
    costs.push_back(static_cast<double>(bytes));
  }
  return costs;
}

}  // namespace

Sequence without_budget(const Problem& problem, const Sequence& listed, bool reorder,
                        Deadline& deadline) {
  const Timeline start = timeline_of(problem, recompute_forgotten(problem, listed));
  return reorder ? rearrange(problem, start, 1, deadline) : start.ops;
}

Sequence within_budget(const Problem& problem, const Sequence& listed,
                       const std::vector<double>& costs, Bytes budget, Deadline& deadline,
                       bool is_quick) {
  const Timeline start = timeline_of(problem, recompute_forgotten(problem, listed));
  if (start.peak <= budget) return start.ops;
  const Timeline reordered = timeline_of(problem, rearrange(problem, start, 1, deadline));
  if (reordered.peak <= budget) return reordered.ops;

  Search by_bytes(problem, bytes_touched(problem), start.ops.size(), deadline);
  Timeline best = start;
  by_bytes.descend(best, budget);
  if (reordered.peak < best.peak) best = reordered;
  const Timeline floor = best;
  const Bytes target = std::max(budget, floor.peak);

  Search search(problem, costs, start.ops.size(), deadline);
  search.relax(best, target);
  for (Timeline attempt : {start, reordered}) {
    // A fresh start rarely gets all the way down to the floor.
    if (is_quick || (listed.size() > kDeepOps && budget < floor.peak)) break;
    if (!search.shrink_and_rearrange(attempt, target)) continue;
    search.relax(attempt, target);
    if (search.cost_of(attempt) < search.cost_of(best)) best = attempt;
  }
  if (!is_quick) search.polish(best, target);
  // When the budget cannot be met, report the peak that does not depend on the costs. A lower one
  // might not be reached again with other measurements.
  return budget < floor.peak && best.peak < floor.peak ? floor.ops : best.ops;
}

Sequence improved(const Problem& problem, const Sequence& sequence,
                  const std::vector<double>& costs, std::size_t listed_length, Deadline& deadline) {
  Timeline best = timeline_of(problem, sequence);
  Search(problem, bytes_touched(problem), listed_length, deadline, kPolishSteps).descend(best, 0);
  Search(problem, costs, listed_length, deadline, kPolishSteps).relax(best, best.peak);
  return best.ops;
}

}  // namespace memstow::recompute

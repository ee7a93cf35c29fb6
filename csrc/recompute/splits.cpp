#include "recompute/splits.h"

#include <algorithm>
#include <stdexcept>

namespace memstow::recompute {
namespace {

// A value is not split if it is below both 1/4096 of the peak and 1/4 of the mean size.
constexpr Bytes kMinShareOfPeak = 4096, kMinShareOfMean = 4;
// An input is recomputed too if keeping it would use up more than this share of a split's gain.
// Each share gives one variant of the split.
constexpr double kKeepingShares[] = {0.02, 0.6};

enum class Source { kAvailable, kRecompute, kGiveUp };

// Appends the ops that recompute `wanted`, inputs first. Returns false if some input cannot be had.
template <typename SourceOf, typename OnWrite>
bool append_makers(const Problem& problem, int wanted, SourceOf source_of, OnWrite on_write,
                   Sequence& out) {
  if (problem.maker[wanted] == kNone) return false;
  std::vector<std::pair<int, std::size_t>> path{{problem.maker[wanted], 0}};
  while (!path.empty()) {
    auto& [index, inputs_seen] = path.back();
    const Problem::Op& op = problem.ops[index];
    if (inputs_seen == op.reads.size()) {
      for (const int storage : op.writes) on_write(storage);
      out.push_back(index);
      path.pop_back();
      continue;
    }
    const int input = op.reads[inputs_seen++];
    const Source source = source_of(input);
    if (source == Source::kAvailable) continue;
    if (source == Source::kGiveUp || problem.maker[input] == kNone) return false;
    path.emplace_back(problem.maker[input], 0);
  }
  return true;
}

// Builds the possible splits of one timeline, and estimates how much each would gain.
class Proposer {
 public:
  Proposer(const Problem& problem, const std::vector<double>& costs, const Timeline& timeline,
           Bytes target, int longest)
      : problem_(problem),
        longest_(longest),
        costs_(costs),
        timeline_(timeline),
        last_value_(problem.sizes.size(), kNone),
        last_run_(problem.ops.size(), kNone),
        available_in_(problem.sizes.size()) {
    for (int value = 0; value < std::ssize(timeline.values); ++value) {
      last_value_[timeline.values[value].storage] = value;
    }
    for (int step = 0; step < timeline.length(); ++step) {
      const Bytes excess = std::max<Bytes>(timeline.during[step] - target, 0);
      steps_over_.push_back(steps_over_.back() + (excess > 0));
      area_.push_back(area_.back() + static_cast<double>(excess));
      last_run_[timeline.ops[step]] = step;
    }
  }

  // Appends the splits of a value that is unused strictly between the two steps.
  void propose(int storage, int last_use, int next_use, std::vector<Split>& splits) {
    const double gain =
        std::min(holding_cost(storage, last_use, next_use), area_[next_use] - area_[last_use + 1]);
    Sequence previous;
    for (const double share : kKeepingShares) {
      Sequence remat_ops;
      double loss = 0;
      ++attempt_;
      int length = 0;
      const auto source_of = [&](int input) {
        ++inputs_visited;
        const Source source = choose(input, next_use, share * gain, loss);
        length += source == Source::kRecompute;
        return loss >= gain || length > longest_ ? Source::kGiveUp : source;
      };
      const auto on_write = [&](int output) { available_in_[output] = attempt_; };
      if (!append_makers(problem_, storage, source_of, on_write, remat_ops)) continue;
      if (loss >= gain || remat_ops == previous) continue;
      double cost = 0, unshared_cost = 0;
      for (const int op : remat_ops) {
        cost += costs_[op];
        if (last_run_[op] < next_use) unshared_cost += costs_[op];
      }
      if (unshared_cost < cost) {
        const double least_cost = costs_[remat_ops.back()];
        splits.push_back({next_use, problem_.sizes[storage], cost, remat_ops, true,
                          (gain - loss) / std::max(unshared_cost, least_cost)});
      }
      splits.push_back(
          {next_use, problem_.sizes[storage], cost, remat_ops, false, (gain - loss) / cost});
      previous = std::move(remat_ops);
    }
  }

  std::int64_t inputs_visited = 0;

 private:
  // What holding a storage between two steps adds to the excess, at most.
  double holding_cost(int storage, int from, int to) const {
    return static_cast<double>(problem_.sizes[storage]) * (steps_over_[to] - steps_over_[from + 1]);
  }

  // Decides whether an input needed at `step` is kept or recomputed. Keeping it adds to `loss`.
  Source choose(int storage, int step, double allowance, double& loss) {
    if (available_in_[storage] == attempt_) return Source::kAvailable;
    int index = last_value_[storage];
    while (index != kNone && timeline_.values[index].birth >= step)
      index = timeline_.values[index].earlier;
    if (index == kNone || !timeline_.may_read(timeline_.values[index], step)) {
      return Source::kRecompute;
    }
    if (const int death = timeline_.values[index].death; death < step) {
      const double keeping = holding_cost(storage, death, step);
      if (keeping > allowance && problem_.maker[storage] != kNone) return Source::kRecompute;
      loss += keeping;
    }
    available_in_[storage] = attempt_;
    return Source::kAvailable;
  }

  const Problem& problem_;
  const int longest_;
  const std::vector<double>& costs_;
  const Timeline& timeline_;
  std::vector<int> last_value_;    // by storage
  std::vector<int> last_run_;      // by op
  std::vector<int> available_in_;  // by storage: the attempt that has it at hand
  int attempt_ = 0;
  std::vector<int> steps_over_{0};  // running totals by step
  std::vector<double> area_{0};
};

}  // namespace

Proposals propose_splits(const Problem& problem, const std::vector<double>& costs,
                         const Timeline& timeline, Bytes target, int longest) {
  std::vector<int> last_use;
  Bytes mean = 0;
  for (const Timeline::Value& value : timeline.values) {
    last_use.push_back(value.birth);
    mean += problem.sizes[value.storage] / std::ssize(timeline.values);
  }
  const Bytes negligible = std::min(timeline.peak / kMinShareOfPeak, mean / kMinShareOfMean);
  Proposer proposer(problem, costs, timeline, target, longest);
  std::vector<Split> splits;
  for (int step = 0; step < timeline.length(); ++step) {
    for (const int index : timeline.reads_at(step)) {
      const Timeline::Value& value = timeline.values[index];
      const int before = std::exchange(last_use[index], step);
      const bool is_callers = value.death == timeline.length() && step > timeline.turn_step;
      if (before < timeline.peak_step && timeline.peak_step < step && !is_callers &&
          problem.sizes[value.storage] > negligible) {
        proposer.propose(value.storage, before, step, splits);
      }
    }
  }
  return {std::move(splits), proposer.inputs_visited};
}

Sequence with_splits(const Problem& problem, std::vector<const Split*> splits,
                     const Sequence& sequence) {
  std::ranges::stable_sort(splits, {}, &Split::step);
  std::vector<char> drops_next_run(problem.ops.size());
  Sequence result;
  result.reserve(sequence.size() + splits.size() * splits.front()->remat_ops.size());
  auto next = splits.begin();
  for (int step = 0; step < std::ssize(sequence); ++step) {
    for (; next != splits.end() && (*next)->step == step; ++next) {
      for (const int op : (*next)->remat_ops) {
        result.push_back(op);
        drops_next_run[op] |= (*next)->replaces_later_runs;
      }
    }
    if (!std::exchange(drops_next_run[sequence[step]], 0)) result.push_back(sequence[step]);
  }
  return result;
}

Sequence recompute_forgotten(const Problem& problem, const Sequence& sequence) {
  std::vector<bool> is_gone(problem.sizes.size());
  const auto source_of = [&](int storage) {
    return is_gone[storage] ? Source::kRecompute : Source::kAvailable;
  };
  const auto on_write = [&](int storage) { is_gone[storage] = false; };
  Sequence result;
  for (const int index : sequence) {
    for (const int storage : problem.ops[index].reads) {
      if (is_gone[storage] && !append_makers(problem, storage, source_of, on_write, result)) {
        throw std::invalid_argument("a forgotten tensor is needed, and cannot be made again");
      }
    }
    result.push_back(index);
    if (index == problem.turn) is_gone = problem.is_forgotten;
    for (const int storage : problem.ops[index].writes) on_write(storage);
  }
  return result;
}

}  // namespace memstow::recompute

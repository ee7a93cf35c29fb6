#include "pack/pack.h"

#include <bit>
#include <optional>

#include "pack/booster.h"
#include "pack/exact_search.h"

namespace memstow::pack {
namespace {

// Work is counted in rough nanoseconds, so that dividing it between the two searches needs no
// clock.
constexpr std::uint64_t kSkylineWorkPerItem = 500;
constexpr std::uint64_t kShortSearchWork = 400'000'000;
constexpr std::int64_t kFailuresPerRestart = 50;
// Up to this many items the exact search is the stronger, and gets most of the time.
constexpr std::size_t kFewItems = 600;

// The Luby restart sequence, from index 1: 1, 1, 2, 1, 1, 2, 4, ...
std::int64_t luby(std::uint64_t index) {
  while (!std::has_single_bit(index + 1)) index -= std::bit_floor(index) - 1;
  return static_cast<std::int64_t>((index + 1) / 2);
}

// Alternates skyline passes with restarts of the exact search, and keeps the lowest packing.
class Search {
 public:
  Search(const Problem& problem, const Options& options, Deadline& deadline)
      : problem_(problem),
        options_(options),
        deadline_(deadline),
        booster_(problem),
        proven_bound_(problem.lower_bound) {}

  void run() {
    for (int pass = 0; pass < Booster::kRankings && (pass == 0 || !is_done()); ++pass)
      skyline_pass();
    if (!is_done() && ExactSearch::suits(problem_)) exact_.emplace(problem_, deadline_);
    const std::uint64_t exact_share = problem_.items.size() <= kFewItems ? 15 : 1;
    while (!is_done()) {
      if (exact_ && exact_->work() <= exact_share * skyline_work_) {
        exact_restart();
      } else {
        skyline_pass();
      }
    }
  }

  const std::vector<Height>& offsets() const { return best_offsets_; }
  Height height() const { return best_height_; }
  bool is_optimal() const { return best_height_ <= proven_bound_; }

 private:
  struct Lane {
    std::vector<double> weights;
    std::uint64_t restarts = 0;
  };

  bool is_done() {
    if (is_optimal() || best_height_ * problem_.unit <= Height(options_.sufficient_height))
      return true;
    const bool is_close = static_cast<double>(best_height_ - proven_bound_) <=
                          options_.tolerance * static_cast<double>(proven_bound_);
    const std::uint64_t work = skyline_work_ + (exact_ ? exact_->work() : 0);
    return (is_close && work >= kShortSearchWork) || deadline_.passed();
  }

  void offer(const std::vector<Height>& offsets) {
    const Height height = problem_.height_of(offsets);
    if (height >= best_height_) return;
    best_height_ = height;
    best_offsets_ = offsets;
  }

  void skyline_pass() {
    if (const std::vector<Height>* offsets = booster_.next_pass(deadline_)) offer(*offsets);
    skyline_work_ += kSkylineWorkPerItem * problem_.items.size();
  }

  // Restarts the exact search. Restarts alternate between two lanes: one aims at the lower bound,
  // and the other a little below the best height so far.
  void exact_restart() {
    const bool aims_at_bound = lanes_[0].restarts == lanes_[1].restarts;
    Lane& lane = lanes_[aims_at_bound ? 0 : 1];
    lane.weights.resize(problem_.loads.size(), 1);
    for (double& weight : lane.weights) weight = 1 + 0.95 * (weight - 1);
    const auto gap = static_cast<double>(best_height_ - 1 - proven_bound_);
    const Height capacity =
        aims_at_bound ? proven_bound_
                      : best_height_ - 1 - static_cast<Height>(0.5 * random_.uniform() * gap);
    const auto outcome =
        exact_->run(capacity, kFailuresPerRestart * luby(++lane.restarts), lane.weights, random_);
    if (outcome == ExactSearch::Outcome::kFits) offer(exact_->offsets());
    if (outcome == ExactSearch::Outcome::kImpossible) proven_bound_ = capacity + 1;
  }

  const Problem& problem_;
  const Options& options_;
  Deadline& deadline_;
  Booster booster_;
  std::optional<ExactSearch> exact_;
  std::array<Lane, 2> lanes_;
  Random random_;
  std::uint64_t skyline_work_ = 0;
  Height proven_bound_;
  Height best_height_ = UINT64_MAX;
  std::vector<Height> best_offsets_;
};

}  // namespace

Packing pack(const Buffers& buffers, const Options& options, Deadline& deadline) {
  const Problem problem(buffers, options.alignment);
  Search search(problem, options, deadline);
  search.run();
  const auto to_bytes = [&](Height units) {
    return static_cast<std::int64_t>(units * problem.unit);
  };
  Packing packing{std::vector<std::int64_t>(buffers.sizes.size()), to_bytes(search.height()),
                  to_bytes(problem.lower_bound), search.is_optimal()};
  for (std::size_t i = 0; i < problem.items.size(); ++i) {
    packing.offsets[problem.items[i].input_index] = to_bytes(search.offsets()[i]);
  }
  return packing;
}

}  // namespace memstow::pack

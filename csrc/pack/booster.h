#pragma once

#include <array>

#include "pack/skyline.h"

namespace memstow::pack {

// Runs skyline passes, choosing the priority order of the items for each. It first tries six fixed
// rankings. Then it cycles through them, best first, and after each pass boosts the priority of the
// items where that pass stood too high. This walk can drift to poor orders, so every other pass
// starts from the best result so far instead.
class Booster {
 public:
  static constexpr int kRankings = 6;

  explicit Booster(const Problem& problem);

  // Runs one more pass and returns its offsets, or null if the deadline cut it short. The first
  // pass always finishes.
  const std::vector<Height>* next_pass(Deadline& deadline);

 private:
  struct Attempt {
    std::vector<double> keys;
    std::vector<Height> offsets;
    Height height = UINT64_MAX;
  };

  void use_ranking(int ranking);
  void use_pressure_length(int power);
  void boost(Attempt& attempt);
  void sort_by(const std::vector<double>& keys);

  const Problem& problem_;
  Skyline skyline_;
  Random random_;
  Attempt walk_, best_, variant_;
  std::vector<int> tie_order_, order_;
  std::array<std::pair<Height, int>, kRankings> results_{};  // (height, ranking)
  std::size_t passes_ = 0;
  int cycle_ = 0;
  int stale_passes_;
  Height cycle_best_ = 0;
};

}  // namespace memstow::pack

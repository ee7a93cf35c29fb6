// Runs the packer and the searches on random input, chiefly for the sanitizers' sake.

#include <algorithm>
#include <numeric>

#include "check/collisions.h"
#include "harness.h"
#include "order/reorder.h"
#include "pack/pack.h"
#include "recompute/schedule.h"

namespace memstow {

TEST(random_packings_have_no_collisions) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 60; ++trial) {
    std::vector<std::int64_t> sizes, lowers, uppers;
    for (int i = 0; i < trial * trial / 8; ++i) {
      sizes.push_back(static_cast<std::int64_t>(random() % 100));
      lowers.push_back(static_cast<std::int64_t>(random() % 80));
      uppers.push_back(lowers.back() + 1 + static_cast<std::int64_t>(random() % 20));
    }
    Deadline deadline(0.03);
    const pack::Packing packing = pack::pack({sizes, lowers, uppers}, {1 + trial % 3}, deadline);
    CHECK(packing.height >= packing.lower_bound);
    CHECK(find_collisions(sizes, lowers, uppers, packing.offsets, 1).empty());
  }
}

TEST(a_new_order_respects_dependencies_and_is_no_worse) {
  std::mt19937 random(2);
  for (int count = 1; count < 150; count += 7) {
    std::vector<order::Dataflow::Op> ops(static_cast<std::size_t>(count));
    std::vector<order::Bytes> sizes;
    order::Order listed;
    for (int op = 0; op < count; ++op) {
      listed.push_back(op);
      sizes.push_back(static_cast<order::Bytes>(1 + random() % 3));
      ops[op].writes = {op};
      for (int earlier = std::max(0, op - 12); earlier < op; ++earlier) {
        if (random() % 8) continue;
        ops[op].reads.push_back(earlier);
        if (sizes[earlier] == sizes[op]) ops[op].in_place.emplace_back(earlier, op);
      }
      ops[op].predecessors = ops[op].reads;
    }
    const order::Dataflow graph(ops, sizes, {count - 1});
    Deadline deadline(0.1);
    const order::Order found = order::reorder(graph, deadline);
    CHECK(std::ranges::is_permutation(found, listed));
    for (auto op = found.begin(); op != found.end(); ++op) {
      for (const int earlier : ops[*op].predecessors) CHECK(std::count(found.begin(), op, earlier));
    }
    CHECK(std::ranges::max(graph.profile(found).during) <=
          std::ranges::max(graph.profile(listed).during));
  }
}

TEST(a_schedule_meets_every_budget_from_its_least_up) {
  std::mt19937 random(3);
  for (int layers = 1; layers < 14; layers += 3) {
    // Forward op i writes storage i. After the turn, each op also reads one of those, in reverse.
    recompute::Problem problem;
    problem.turn = layers;
    for (int op = 0; op <= 2 * layers + 1; ++op) {
      const bool is_pure = op != layers && op <= 2 * layers && random() % 8;
      problem.ops.push_back({{}, {}, {op}, {}, is_pure});
      if (op > 0) problem.ops.back().reads.push_back(op - 1);
      if (op > layers && op <= 2 * layers) problem.ops.back().reads.push_back(2 * layers - op);
      problem.sizes.push_back(static_cast<order::Bytes>(100 + random() % 100));
      problem.maker.push_back(is_pure ? op : recompute::kNone);
    }
    problem.is_forgotten.resize(problem.sizes.size());
    recompute::Sequence listed(problem.ops.size());
    std::iota(listed.begin(), listed.end(), 0);
    const std::vector<double> costs(listed.size(), 1);
    Deadline deadline(60);
    recompute::Timeline timeline(problem);
    CHECK(timeline.assign(recompute::within_budget(problem, listed, costs, 0, deadline)));
    const order::Bytes least = timeline.peak;
    for (const order::Bytes budget : {least, least + 300}) {
      CHECK(timeline.assign(recompute::within_budget(problem, listed, costs, budget, deadline)));
      CHECK(timeline.peak <= budget);
    }
  }
}

}  // namespace memstow

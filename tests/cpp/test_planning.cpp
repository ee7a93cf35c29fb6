// Runs the packer and the search for an order on random input, chiefly for the sanitizers' sake.

#include <algorithm>

#include "check/collisions.h"
#include "harness.h"
#include "order/reorder.h"
#include "pack/pack.h"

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

}  // namespace memstow
